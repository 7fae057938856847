"""Reads the file that --chat-template names."""

import json
from pathlib import Path

from baton.errors import SetupError

_REMEDY = "give --chat-template a Jinja file, or leave it out to use the model's own template"


def read_template_file(given: str) -> str:
    """Jinja, or the chat_template.json that transformers saves."""
    path = Path(given).expanduser()
    try:
        text = path.read_text("utf-8-sig")
        as_sglang_reads = text.strip("\n").replace("\\n", "\n")
        source = json.loads(text)["chat_template"] if path.suffix == ".json" else as_sglang_reads
    except OSError as error:
        cause = error.strerror if path.suffix else "there is no such file, and Baton has no templates by name"
        raise SetupError(f"cannot read {given}: {cause}; {_REMEDY}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{given} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise SetupError(f"{given} is not JSON ({error}); {_REMEDY}") from None
    except (KeyError, TypeError):
        raise SetupError(f"{given} has no chat_template, and roles with separators are not read; {_REMEDY}") from None
    if not isinstance(source, str) or "messages" not in source:
        raise SetupError(f"{given} is not a template that reads `messages`; {_REMEDY}")
    return source
