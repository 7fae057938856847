"""Turns the failure of a rank during an admin call into that call's error."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import RequestError, SetupError
from baton.transport.channel import ChannelError


@contextmanager
def as_request_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise RequestError(str(error)) from error
    except ChannelError as error:
        raise RequestError(f"a rank was lost: {error}", status=503) from error
