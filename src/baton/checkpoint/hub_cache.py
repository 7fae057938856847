"""Reads the hub's cache, and asks the hub which commit a revision is.

Neither uses the hub's client, which takes longer to import than a small model takes to load.
"""

import json
import os
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import quote

COMMIT = re.compile(r"[0-9a-f]{40}")
ASK_TIMEOUT_S = 3.0


class Listing(NamedTuple):
    commit: str
    files: frozenset[str] | None  # all that the commit has, if that is known


class UnknownRevisionError(Exception):
    """The hub has the repository, and says that it has no such revision."""


def _settings() -> ModuleType:
    """Imported on first use, so that a model in a folder needs none of the hub's package."""
    from huggingface_hub import constants

    return constants


class Repository:
    def __init__(self, name: str, download_dir: str | None) -> None:
        self.name = name
        self.cache = Path(download_dir or _settings().HF_HUB_CACHE).expanduser().absolute()
        self._root = self.cache / f"models--{name.replace('/', '--')}"

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def cached(self, revision: str) -> Listing | None:
        """The commit and files that the revision last resolved to, if cached."""
        try:
            commit = revision if COMMIT.fullmatch(revision) else (self._root / "refs" / revision).read_text().strip()
        except OSError:
            return None
        try:
            tree = json.loads((self._root / "trees" / f"{commit}.json").read_bytes())
            return Listing(commit, frozenset(tree["files"]))
        except (OSError, ValueError, KeyError):  # not every client keeps the list
            return Listing(commit, None)

    def write_ref(self, revision: str, commit: str) -> None:
        """Writes the revision's ref. The client does so only for downloads by name, and Baton downloads by commit."""
        if (known := self.cached(revision)) and known.commit == commit:
            return
        ref, draft = self._root / "refs" / revision, self._root / f"ref-{os.getpid()}-{threading.get_ident()}"
        with suppress(OSError):  # a cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(commit)
            draft.replace(ref)

    def resolve(self, revision: str) -> Listing:
        """Resolves the revision on the hub. Raises `OSError` if it does not answer in time."""
        answer: Future[Listing] = Future()

        def fetch() -> None:
            try:
                answer.set_result(self._fetch_listing(revision))
            except UnknownRevisionError as error:
                answer.set_exception(error)
            except Exception as error:  # a proxy may answer with anything
                answer.set_exception(OSError(str(error)))

        # A socket's timeout does not bound a DNS lookup or a reply that trickles.
        threading.Thread(target=fetch, name="baton-hub", daemon=True).start()
        try:
            return answer.result(ASK_TIMEOUT_S)
        except TimeoutError:
            raise OSError(f"no answer in {ASK_TIMEOUT_S:.0f} s") from None

    def _fetch_listing(self, revision: str) -> Listing:
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        request = Request(f"{_settings().ENDPOINT}/api/models/{self.name}/revision/{quote(revision, safe='')}")
        if token := _token():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        try:
            with urlopen(request, timeout=ASK_TIMEOUT_S) as response:
                summary = json.load(response)
        except HTTPError as error:
            with error:
                if error.headers.get("X-Error-Code") == "RevisionNotFound":
                    raise UnknownRevisionError from None
                raise
        if not COMMIT.fullmatch(summary["sha"]):
            raise ValueError("its answer names no commit")
        return Listing(summary["sha"], frozenset(each["rfilename"] for each in summary["siblings"]))


def is_offline() -> bool:
    return bool(_settings().HF_HUB_OFFLINE)


def _token() -> str | None:
    if _settings().HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return None
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    with suppress(OSError):
        token = token or Path(_settings().HF_TOKEN_PATH).read_text()
    return "".join(token.split()) if token else None
