"""Reads the files in which transformers saves a tokenizer and its chat templates, with the same precedence."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from baton.errors import SetupError
from baton.text.gguf_tokenizer import tokenizer_files

REMEDY = "download the model again, or copy the file from the model that it was made from"

_TEMPLATE_FOLDER = "additional_chat_templates"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    f"{_TEMPLATE_FOLDER}/default.jinja",
    f"{_TEMPLATE_FOLDER}/tool_use.jinja",
)
# These are read only in place of tokenizer.json.
_OTHER_VOCABULARY_FILES = ("vocab.json", "merges.txt", "tekken.json", "tokenizer.model")
_TRANSFORMERS_MAJOR = 5  # the version whose reading this follows


class GivenTemplate(NamedTuple):
    """The chat template that --chat-template names."""

    source: str  # Jinja
    stop_strings: tuple[str, ...] = ()  # these end a chat's answer
    is_fastchat: bool = False  # it was made from role names and separators


class TokenizerFiles:
    def __init__(self, path: Path, chat_template: GivenTemplate | None = None) -> None:
        """`path` is a folder, or a GGUF file that stands for one. `chat_template` replaces its templates."""
        self.path = path
        self.given_template = chat_template
        self._made = tokenizer_files(path) if path.is_file() else {}
        # Kept, since the folder may move while a worker runs.
        self.contents = {name: self.read(name) for name in _SMALL_FILES if self.has(name)}
        if chat_template:
            self.contents["chat_template.jinja"] = chat_template.source.encode()
        self.model_config = self.json("config.json")
        self.settings = self.json("tokenizer_config.json")
        if self.is_old_style:
            self._add_special_tokens_map()
        names = [self.tokenizer_name] if self.has(self.tokenizer_name) else _OTHER_VOCABULARY_FILES
        # Kept too, so that another process can build the same tokenizer.
        self.vocabularies = {name: self.read(name) for name in names if self.has(name)}

    @property
    def is_old_style(self) -> bool:
        """Newer folders list added tokens in `tokenizer_config.json`, and the other files' lists are then ignored."""
        return "added_tokens_decoder" not in self.settings

    @property
    def tokenizer_name(self) -> str:
        """A folder may have a `tokenizer.json` for each of several versions of transformers."""
        matches = (re.fullmatch(r"tokenizer\.(\d+)[\d.]*json", each) for each in self._versioned_names())
        usable = [match[0] for match in matches if match and int(match[1]) <= _TRANSFORMERS_MAJOR]
        return max(usable, default="tokenizer.json")

    def has(self, name: str) -> bool:
        return name in self._made or (self.path / name).exists()

    def read(self, name: str) -> bytes:
        try:
            return self._made.get(name) or (self.path / name).read_bytes()
        except OSError as error:
            raise self.damaged(name, error) from None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a small file, which a model need not have."""
        try:
            value = json.loads(self.contents.get(name, b"{}"))
        except ValueError as error:
            raise self.damaged(name, error) from None
        if not isinstance(value, dict):
            raise self.damaged(name, "it is not a JSON object")
        return value

    def damaged(self, name: str, cause: object) -> SetupError:
        if self._made:
            return SetupError(f"cannot read the tokenizer in {self.path}: {cause!s:.200}; download the file again")
        return SetupError(f"cannot read {self.path / name}: {cause}; {REMEDY}")

    def chat_templates(self) -> dict[str, str]:
        """`default` and `tool_use`, as far as the model has them. No request can ask for another."""
        if self.given_template:
            return {"default": self.given_template.source}
        paths = [("default", "chat_template.jinja")]
        paths += [(name, f"{_TEMPLATE_FOLDER}/{name}.jinja") for name in ("default", "tool_use")]
        in_files = {name: self.contents[path].decode() for name, path in paths if path in self.contents}
        of_tokenizer = in_files or self.settings.get("chat_template")
        of_processor = self.json("processor_config.json").get("chat_template")
        of_processor = of_processor or self.json("chat_template.json").get("chat_template")
        # transformers makes the prompts of a model with images through its processor, which has files of its own.
        has_processor = "vision_config" in self.model_config
        found = ((of_processor or of_tokenizer) if has_processor else (of_tokenizer or of_processor)) or {}
        if isinstance(found, str):
            return {"default": found}
        named = {each["name"]: each["template"] for each in found} if isinstance(found, list) else found
        return {name: named[name] for name in ("default", "tool_use") if name in named}

    def _versioned_names(self) -> list[str]:
        return list(map(str, self.settings.get("fast_tokenizer_files") or ()))

    def _add_special_tokens_map(self) -> None:
        for name, value in self.json("special_tokens_map.json").items():
            listed = extra_special_tokens(self.settings)
            if name == "extra_special_tokens" and isinstance(value, list):
                self.settings[name] = [*listed, *value]
            elif name == "extra_special_tokens" and isinstance(value, dict):
                self.settings |= value
            elif name != "additional_special_tokens" or not listed:
                self.settings[name] = value | {"special": True} if isinstance(value, dict) else value


def extra_special_tokens(settings: dict[str, Any]) -> list[Any]:
    """The special tokens that have no name."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return extra if isinstance(extra, list) else []
