"""A model's own chat template, run in a sandbox with the helpers that transformers gives it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.errors import RequestError, SetupError
from baton.text.tokenizer import Tokenizer, read_settings

# Marks where the last message ends, wherever the template puts it. A user's text would not hold these.
_END_MARK = "\ue000\U0010fffd\ue001"


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._special_tokens = tokenizer.special_tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            sources = _find_sources(folder, tokenizer)
            self._templates = {name: environment.from_string(source) for name, source in sources.items()}
            self.source = "".join(sources.values())
            trees = map(environment.parse, sources.values())
            self.variables = {node.name for tree in trees for node in tree.find_all(jinja2.nodes.Name)}
        except (jinja2.TemplateError, OSError, ValueError, TypeError, KeyError) as error:
            raise SetupError(f"the chat template in {folder} is damaged: {error}; download it again") from None

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any] | None = None,
        *,
        continue_last: bool = False,
        image_mark: str | None = None,
    ) -> str:
        """A model that reads images gets each content as a list of parts, with an image for each `image_mark`."""
        variables = {**self._special_tokens, "add_generation_prompt": not continue_last, **(variables or {})}
        template = (variables.get("tools") and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise RequestError("this model has no chat template for messages; use /v1/completions", field="messages")
        if continue_last:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END_MARK}]
        if image_mark:
            messages = [{**message, "content": _parts(message["content"], image_mark)} for message in messages]
        try:
            text = template.render(variables, messages=messages)
            return text[: text.rindex(_END_MARK)] if continue_last else text
        except Exception as error:  # a template is a program, and may fail in any way on input it dislikes
            raise RequestError(f"the model's chat template refused the messages: {error}", field="messages") from None


def _parts(content: str, image_mark: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for text in content.split(image_mark):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]


def _find_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        return {"default": path.read_text("utf-8-sig")}
    source = (tokenizer.settings | read_settings(folder / "chat_template.json")).get("chat_template")
    if isinstance(source, list):
        return {named["name"]: named["template"] for named in source}
    return {"default": source} if isinstance(source, str) else {}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
