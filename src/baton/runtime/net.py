"""Addresses and listening sockets."""

import asyncio
import errno
import ipaddress
import os
import re
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

from baton.errors import SetupError

_BACKLOG = 2048
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Result = TypeVar("Result")


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Bind early, before the slow part of start-up, so that a busy port is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise SetupError(f"{host!r} is not an address; pass one of this machine's as --host") from None
    sock = socket.socket(family, socket.SOCK_STREAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind(address)
    except OSError as error:
        sock.close()
        raise _cannot_listen(host, port, flag, error) from None
    return sock


def listen(sock: socket.socket) -> None:
    try:
        sock.listen(_BACKLOG)
    except OSError as error:  # two processes may bind one port, and the second learns of it only here
        host, port = sock.getsockname()[:2]
        raise _cannot_listen(host, port, "port", error) from None
    sock.setblocking(False)


async def connect(host: str, port: int) -> socket.socket:
    loop = asyncio.get_running_loop()
    family, _, _, _, address = (await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        await loop.sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def resolve(host: str) -> list[str]:
    """The IP addresses that a connection to `host` would reach, each in canonical form."""
    entries = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    addresses = (ipaddress.ip_address(entry[4][0]) for entry in entries)
    ips = (str(getattr(address, "ipv4_mapped", None) or address) for address in addresses)
    return list(dict.fromkeys(_LOOPBACK_BY_WILDCARD.get(ip, ip) for ip in ips))


async def connect_to_first(ips: Sequence[str], connect_to: Callable[[str], Awaitable[Result]]) -> Result:
    """Try a host's addresses in turn. If all fail, the error is that of one that was reached, or else the last."""
    for ip in ips[:-1]:
        try:
            return await connect_to(ip)
        except OSError as error:
            if error.errno is None:
                raise
    return await connect_to(ips[-1])


def is_loopback(host: str) -> bool:
    """False for a name, which may resolve to anything."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def is_wildcard(host: str) -> bool:
    return host in _LOOPBACK_BY_WILDCARD


def is_same_user(peer: socket.socket) -> bool:
    """Whether the process at the other end of a Unix socket runs as this user."""
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, flag: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise SetupError(f"{flag} is {address!r}; write it like 10.0.0.1:5000")


def http_url(host: str, port: int, has_tls: bool = False) -> str:
    return f"http{'s' * has_tls}://{host_and_port(host, port)}"


def host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise SetupError(f"{url!r} is not a server's URL; write it like http://127.0.0.1:30000")


def is_protected(url: str) -> bool:
    """Whether the URL has TLS or stays on this machine, so that nobody on the network can change its reply."""
    with suppress(SetupError, ValueError):
        host = host_of(url)
        return urlsplit(url).scheme == "https" or host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


def local_url(sock: socket.socket, has_tls: bool = False) -> str:
    """The URL at which this machine reaches a listener."""
    host, port = sock.getsockname()[:2]
    return http_url(_LOOPBACK_BY_WILDCARD.get(host, host), port, has_tls)


def describe(error: BaseException) -> str:
    """A short reason for a failed connection."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if certificate_error := getattr(getattr(error, "certificate_error", error), "verify_message", None):
        return (
            f"its certificate is refused ({certificate_error}); name its authority in --ca-cert-paths or SSL_CERT_FILE"
        )
    if isinstance(tls_error := error.__cause__ or error, ssl.SSLError):  # its errno is OpenSSL's, and not the system's
        return f"TLS failed ({(tls_error.reason or 'closed').lower().replace('_', ' ')})"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or type(error).__name__


def describe_call(error: BaseException, url: str) -> str:
    """Under TLS 1.3, a server that refuses a client's certificate may just close the connection."""
    reason = describe(error)
    if url.startswith("https:") and re.search("closed|disconnected|reset|broken pipe|alert|eof", reason):
        return f"{reason}; if it has --ssl-ca-certs, pass a --client-cert-path from that authority"
    return reason


def _cannot_listen(host: str, port: int, flag: str, error: OSError) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        return SetupError(f"port {port} on {host} is already in use; stop what uses it, or pass another {flag}")
    return SetupError(f"cannot listen on {host} port {port}: {describe(error)}; pass another --host or {flag}")
