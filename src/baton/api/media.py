"""Reads an image from base64, an allowed URL or, for `baton.Engine` only, a file."""

import asyncio
import base64
import os
import re
from collections.abc import Collection
from pathlib import Path

import aiohttp
from yarl import URL

from baton import limits
from baton.errors import RequestError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}://")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_LONGEST_PATH_CHARS = 4096
_LONGEST_URL_CHARS = 8192
_PIECE_CHARS = 2**20


async def read_source(source: str, field: str, allowed_hosts: Collection[str], *, allows_paths: bool) -> bytes:
    if allows_paths and source.startswith("file://"):
        source = URL(source).path
    if _URL.match(source):
        content = await _download(_allowed_url(source, field, allowed_hosts), field)
    # A JPEG in base64 starts with a slash, so only the disk can tell a path from it.
    elif allows_paths and len(source) < _LONGEST_PATH_CHARS and await asyncio.to_thread(os.path.isfile, source):
        content = await asyncio.to_thread(_read_file, source, field)
    else:
        content = await _decode_base64(source, field, allows_paths)
    if len(content) > limits.MAX_IMAGE_BYTES:
        raise RequestError(f"{field} has an image over the limit of {limits.MAX_IMAGE_BYTES} bytes", field=field)
    return content


def _read_file(path: str, field: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(limits.MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"{field} names a file that cannot be read: {error.strerror}", field=field) from None


async def _decode_base64(source: str, field: str, allows_paths: bool) -> bytes:
    """Decodes in pieces, since decoding holds the GIL. Stops soon after the limit."""
    header, content, rest = _DATA_URL.match(source), bytearray(), b""
    try:
        for start in range(header.end() if header else 0, len(source), _PIECE_CHARS):
            piece = rest + source[start : start + _PIECE_CHARS].encode().translate(None, b"\r\n")
            whole_bytes = len(piece) - len(piece) % 4
            content += base64.b64decode(piece[:whole_bytes], validate=True)
            rest = piece[whole_bytes:]
            if len(content) > limits.MAX_IMAGE_BYTES:
                return bytes(content)
            await asyncio.sleep(0)
        content += base64.b64decode(rest, validate=True)
        return bytes(content)
    except ValueError:
        paths = "the path of a file" if allows_paths else "an allowed URL; only baton.Engine reads files"
        raise RequestError(
            f"{field} has an image that is not base64, a data URL of it or {paths}", field=field
        ) from None


def _allowed_url(source: str, field: str, allowed_hosts: Collection[str]) -> URL:
    """Checks the host on the same object that is then fetched, so two URL parsers cannot disagree about it."""
    try:
        url = URL(source) if len(source) <= _LONGEST_URL_CHARS else URL()
        names = {url.host, url.raw_host}
    except ValueError:
        url, names = URL(), set()
    if url.scheme not in ("http", "https") or not url.raw_host:
        message = f"{field} has a URL that is not a valid one of http or https; send the image as a data URL"
        raise RequestError(message, field=field)
    if names.isdisjoint(host.lower() for host in allowed_hosts):
        message = (
            f"{field} names the host {url.raw_host[:200]!r}, which is not in --allowed-media-domains; "
            "send the image as a data URL"
        )
        raise RequestError(message, field=field)
    return url


async def _download(url: URL, field: str) -> bytes:
    """Stops soon after the limit. A redirect is not followed, since it could lead anywhere."""
    content = bytearray()
    try:
        async with (
            asyncio.timeout(limits.MAX_IMAGE_FETCH_SECONDS),
            aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session,
            session.get(url, allow_redirects=False) as reply,
        ):
            if reply.status == 200:
                while len(content) <= limits.MAX_IMAGE_BYTES and (chunk := await reply.content.readany()):
                    content += chunk
                return bytes(content)
            cause = f"it answered {reply.status}" + ", and redirects are not followed" * (300 <= reply.status < 400)
    except TimeoutError:
        cause = f"it took over the limit of {limits.MAX_IMAGE_FETCH_SECONDS} seconds"
    except (aiohttp.ClientError, ValueError) as error:
        cause = type(error).__name__  # its text could hold what some other service said
    raise RequestError(f"{field} has an image that could not be fetched from {url.raw_host}: {cause}", field=field)
