"""Distinguishes the router's own lack of file descriptors, ports or memory from an unreachable worker."""

import errno
import logging
import math
import socket
import time

import aiohttp

from baton.errors import RequestError
from baton.runtime import net

logger = logging.getLogger(__name__)

_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_RECENT_S, _LOG_INTERVAL_S = 1.0, 10.0


class ResourceErrors:
    def __init__(self) -> None:
        self._cause = ""
        self._noted_at_s = self._logged_at_s = -math.inf

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self._noted_at_s < _RECENT_S

    def note(self, error: Exception) -> bool:
        """Record a failure to connect if the router's own resources caused it, and return whether they did."""
        # A resolver that cannot open a file reports an unknown name.
        cause = _failure_to_open_socket() if isinstance(error, aiohttp.ClientConnectorDNSError) else error
        if not isinstance(cause, OSError) or cause.errno not in _OWN_ERRORS:
            return False
        self._cause, self._noted_at_s = net.describe(cause), time.monotonic()
        if self._noted_at_s - self._logged_at_s > _LOG_INTERVAL_S:
            self._logged_at_s = self._noted_at_s
            logger.error("%s", self.error().message)
        return True

    def error(self) -> RequestError:
        message = f"the router cannot open a connection to a worker: {self._cause}; raise its limits (ulimit -n)"
        return RequestError(message, status=503)


def _failure_to_open_socket() -> OSError | None:
    try:
        socket.socket().close()
    except OSError as error:
        return error
    return None
