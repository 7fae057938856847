"""The two kinds of failure that users see."""

import json


class SetupError(Exception):
    """Baton cannot start as asked. The message is one line: the cause, then the remedy."""


class RequestError(Exception):
    """One request cannot be served. `status` is its HTTP status, and `field` the part at fault."""

    def __init__(self, message: str, *, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.status = status


def install_hint(extra: str) -> str:
    return f'in a clone of Baton, run: pip install ".[{extra}]"'


def error_message(body: bytes) -> str:
    """The message in a server's reply to a request that failed."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"the server answered {body[:200]!r}"
