"""Baton serves language models with prefill and decode on separate workers."""

from typing import TYPE_CHECKING, Any

from baton.errors import RequestError, SetupError

if TYPE_CHECKING:
    from baton.api.python.engine import Engine

__version__ = "0.1.0"

__all__ = ["Engine", "RequestError", "SetupError", "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the commands which need no engine start quickly.
    if name == "Engine":
        from baton.api.python.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
