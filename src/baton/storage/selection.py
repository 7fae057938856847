"""Validates the --hicache-storage-* flags, and opens the backend that they name."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from baton.errors import SetupError, install_hint
from baton.runtime import net
from baton.storage.file import FileStore
from baton.storage.mooncake import MooncakeStore
from baton.storage.protocol import Store

_BACKEND_FLAG = "--hicache-storage-backend"
_PATH_FLAG = "--hicache-storage-path"
_EXAMPLE_URLS = {"redis": "redis://127.0.0.1:6379", "mooncake": "mooncake://127.0.0.1:50051"}


def check_store(backend: str, path: str | None) -> None:
    """Raise for any mistake in the flags that shows without connecting to the store."""
    if backend == "file":
        if path and "://" in path:
            raise SetupError(f"{_PATH_FLAG} is a URL, and {_BACKEND_FLAG} is file; pass a folder, or another backend")
        return
    if backend not in _EXAMPLE_URLS:
        raise SetupError(f"{_BACKEND_FLAG} is {backend!r}; pass file, redis or mooncake")
    if not (path and _is_url_for(backend, path)):  # the path is not shown: a malformed one may hide a password
        raise SetupError(
            f"{_BACKEND_FLAG} {backend} needs its server's URL; pass {_PATH_FLAG} {_EXAMPLE_URLS[backend]}"
        )
    if find_spec(backend) is None:
        raise SetupError(f"{_BACKEND_FLAG} {backend} needs an extra; {install_hint(backend)}")


def open_store(backend: str, path: str | None, size_bytes: int | None, own_host: str) -> Store:
    """A server that is down is no error: the store connects when it is used. Peers reach this process at `own_host`."""
    check_store(backend, path)
    if backend == "file":
        return FileStore(Path(path).expanduser() if path else default_folder(), size_bytes)
    assert path
    if backend == "mooncake":
        master = net.split_address(urlsplit(path).netloc, _PATH_FLAG)
        return MooncakeStore(master, size_bytes or 0, own_host)
    from baton.storage.redis import RedisStore  # needs its extra

    return RedisStore(path, str(shown_path(path)), size_bytes)


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton", "kv")


def shown_path(path: str | None) -> str | None:
    """The path for logs and replies: without a URL's user, password and options, which may hold a password too."""
    if not path or "://" not in path:
        return path
    scheme, _, rest = path.partition("://")
    before_options = rest.partition("?")[0]
    if "@" in rest.removeprefix(before_options):  # no telling whether the password holds a ? or an option holds an @
        return f"{scheme}://..."
    return f"{scheme}://{before_options.rpartition('@')[2]}"


def _is_url_for(backend: str, path: str) -> bool:
    with suppress(ValueError):
        url = urlsplit(path)
        if backend == "mooncake":
            return bool(url.hostname and url.port and "@" not in path and path == f"mooncake://{url.netloc}")
        if url.scheme == "unix":
            return bool(url.path)
        database = url.path.strip("/") or "0"
        return bool(url.scheme in ("redis", "rediss") and url.hostname and url.port != 0 and database.isdecimal())
    return False
