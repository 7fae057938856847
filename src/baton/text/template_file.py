"""Reads the chat template that --chat-template names."""

import json
from pathlib import Path
from typing import Any

import msgspec

from baton.errors import SetupError
from baton.text import fastchat
from baton.text.tokenizer_files import GivenTemplate

_REMEDY = (
    f"give --chat-template a Jinja file, a JSON file or one of {', '.join(fastchat.BUILT_IN)}, "
    "or leave it out to use the model's own template"
)


def read_template(given: str) -> GivenTemplate:
    """A built-in name, a Jinja file, transformers' chat_template.json, or SGLang's JSON of roles and separators."""
    if given in fastchat.BUILT_IN:
        return fastchat.BUILT_IN[given]
    path = Path(given).expanduser()
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix == ".json":
            return _from_json(json.loads(text), given)
    except FileNotFoundError:
        raise SetupError(f"cannot read {given}: there is no such file or built-in template; {_REMEDY}") from None
    except OSError as error:
        raise SetupError(f"cannot read {given}: {error.strerror}; {_REMEDY}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{given} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise SetupError(f"{given} is not JSON ({error}); {_REMEDY}") from None
    return _from_jinja(text.strip("\n").replace("\\n", "\n"), given)  # as SGLang reads it


def _from_jinja(source: object, given: str) -> GivenTemplate:
    if not isinstance(source, str) or "messages" not in source:
        raise SetupError(f"{given} is not a template that reads `messages`; {_REMEDY}")
    return GivenTemplate(source)


def _from_json(fields: Any, given: str) -> GivenTemplate:
    if isinstance(fields, dict) and "chat_template" in fields:
        return _from_jinja(fields["chat_template"], given)
    try:
        template = msgspec.convert(fields, fastchat.ConversationTemplate)
    except msgspec.ValidationError as error:
        remedy = "give it chat_template, or the strings system, user, assistant and sep_style"
        raise SetupError(f"{given} is not a chat template ({error}); {remedy}") from None
    if template.sep_style not in fastchat.STYLES:
        raise SetupError(
            f"the sep_style {template.sep_style!r} in {given} is not supported; "
            f"use one of {', '.join(fastchat.STYLES)}, or a Jinja file"
        )
    return template.as_jinja()
