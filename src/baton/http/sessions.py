"""SGLang-style sessions: token histories kept on the server that clients connect to, so they survive a lost worker."""

import time
import uuid
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from baton import limits
from baton.config import SessionConfig
from baton.errors import RequestError

Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)]


class OpenSession(Struct, kw_only=True):
    session_id: Name | None = None
    capacity_of_str_len: int | None = None  # SGLang's hint of the size to expect, which nothing here needs


class CloseSession(Struct):
    session_id: Name


class SessionParams(Struct, kw_only=True):
    id: Name | None = None
    rid: Name | None = None  # the turn to continue from; by default the latest
    offset: int | None = None  # keep only this many tokens of the history
    replace: bool | None = None  # forget the turns that followed that one; with no `rid`, all turns
    drop_previous_output: bool | None = None


class Turn(Struct, frozen=True):
    rid: str
    prompt: Sequence[int]
    output: Sequence[int]


class _TurnNode(NamedTuple):
    turn: Turn
    parent: str | None


@dataclass
class _Session:
    used_at: float
    nodes: dict[str, _TurnNode] = field(default_factory=dict)  # oldest first


class Continuation:
    """One request's position in a session. The session changes only if the request succeeds."""

    def __init__(self, session: _Session, params: SessionParams) -> None:
        self._session = session
        self._replaces = bool(params.replace)
        self._parent = params.rid if params.rid or params.replace else next(reversed(session.nodes), None)
        self.history: list[int] = []
        if self._parent:
            if (node := session.nodes.get(self._parent)) is None:
                message = f"session_params.rid {self._parent!r} is no turn that this session still has"
                raise RequestError(message, field="session_params.rid")
            tokens = [*node.turn.prompt, *(() if params.drop_previous_output else node.turn.output)]
            self.history = tokens[: params.offset or None]

    def record(self, turn: Turn) -> None:
        nodes = self._session.nodes
        if self._replaces:
            replaced = {self._parent}
            for rid, node in list(nodes.items()):
                if node.parent in replaced or not self._parent:
                    replaced.add(rid)
                    del nodes[rid]
        nodes.pop(turn.rid, None)
        nodes[turn.rid] = _TurnNode(Turn(turn.rid, array("i", turn.prompt), array("i", turn.output)), self._parent)
        sizes = [len(node.turn.prompt) + len(node.turn.output) for node in nodes.values()]
        while len(sizes) > limits.MAX_SESSION_TURNS or (len(sizes) > 1 and sum(sizes) > limits.MAX_SESSION_TOKENS):
            del nodes[next(iter(nodes))], sizes[0]
        self._session.used_at = time.monotonic()


class Sessions:
    """The sessions of one API key."""

    def __init__(self, config: SessionConfig) -> None:
        self._config = config
        self._sessions: dict[str, _Session] = {}

    def open(self, session_id: str | None) -> str:
        self._expire()
        session_id = session_id or uuid.uuid4().hex
        if session_id in self._sessions:
            raise RequestError(f"session_id {session_id!r} is open already", field="session_id")
        if len(self._sessions) >= self._config.max_sessions:
            message = f"the limit of {self._config.max_sessions} open sessions (--max-sessions) is reached"
            raise RequestError(message, status=429)
        self._sessions[session_id] = _Session(time.monotonic())
        return session_id

    def close(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)

    def continuation(self, params: SessionParams | None) -> Continuation | None:
        if params is None or params == SessionParams():
            return None
        if params.id is None:
            raise RequestError("session_params.id is required", field="session_params.id")
        self._expire()
        if (session := self._sessions.get(params.id)) is None:
            message = f"session_params.id {params.id!r} is not an open session; it may have been idle too long"
            raise RequestError(message, field="session_params.id")
        session.used_at = time.monotonic()
        return Continuation(session, params)

    def _expire(self) -> None:
        oldest = time.monotonic() - self._config.session_idle_timeout
        self._sessions = {name: session for name, session in self._sessions.items() if session.used_at > oldest}


class SessionStore(dict[str, Sessions]):
    """Sessions by `Caller.owner`. No key can reach another's sessions, or use up its quota."""

    def __init__(self, config: SessionConfig) -> None:
        self._config = config

    def __missing__(self, owner: str) -> Sessions:
        return self.setdefault(owner, Sessions(self._config))
