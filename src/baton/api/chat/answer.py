"""Collects an answer's events into blocks: runs of reasoning or text, and calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, NamedTuple

from baton.api.call import CallContext
from baton.engine.choice import Choice
from baton.text.chat.events import Arguments, BlockEnd, CallStart, Reasoning, Text
from baton.text.chat.history import CALL_ID_CHARS

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int  # among the answer's blocks
    name: str = ""  # these three are a call's
    call_id: str = ""
    call_index: int = 0
    is_complete: bool = False
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    kind: Literal["start", "delta", "end"]
    block: Block
    text: str = ""


class Answer:
    """One choice's answer. Its ids are the same on every worker that a router gives the request to."""

    def __init__(self, choice: Choice, call: CallContext) -> None:
        # The hex digits from which the ids of the reply, its items and its calls are made.
        self.digits = blake2b(f"{call.id} {call.default_seed} {choice.index}".encode(), digest_size=16).hexdigest()
        self.choice = choice
        self.blocks: list[Block] = []
        self.changes: list[BlockChange] = []  # made by the latest output
        self.reasoning_tokens = 0
        self._open: Block | None = None
        self._call_count = 0
        self._has_broken_call = False

    @property
    def finish(self) -> Literal["stop", "length", "tool_calls"] | None:
        if self.choice.finish is None:
            return None
        if self.choice.finish != "stop" or self._has_broken_call:
            return "length"
        return "tool_calls" if self._call_count else "stop"

    def advance(self) -> None:
        self.changes = list(self._take_events())

    def _take_events(self) -> Iterator[BlockChange]:
        for event in self.choice.events:
            match event:
                case Text(text) | Reasoning(text):
                    kind: BlockKind = "text" if isinstance(event, Text) else "reasoning"
                    if self._open is None or self._open.kind != kind:
                        yield from self._start(Block(kind, len(self.blocks)))
                    yield self._delta(text)
                case CallStart(name):
                    call_id = blake2b(f"{self.digits} {self._call_count}".encode()).hexdigest()[:CALL_ID_CHARS]
                    yield from self._start(Block("call", len(self.blocks), name, call_id, self._call_count))
                    self._call_count += 1
                case Arguments(text):
                    yield self._delta(text)
                case BlockEnd():
                    yield from self._end(is_complete=True)
        if self.choice.finish:
            yield from self._end(is_complete=self.choice.finish == "stop" and not self._is_in_call)

    @property
    def _is_in_call(self) -> bool:
        return self._open is not None and self._open.kind == "call"

    def _start(self, block: Block) -> Iterator[BlockChange]:
        yield from self._end(is_complete=not self._is_in_call)
        self.blocks.append(block)
        self._open = block
        yield BlockChange("start", block)

    def _delta(self, text: str) -> BlockChange:
        assert self._open is not None
        self._open.pieces.append(text)
        return BlockChange("delta", self._open, text)

    def _end(self, *, is_complete: bool) -> Iterator[BlockChange]:
        if block := self._open:
            self._open, block.is_complete = None, is_complete
            self._has_broken_call |= block.kind == "call" and not is_complete
            if block.kind == "reasoning":
                self.reasoning_tokens = len(self.choice.tokens)
            yield BlockChange("end", block)
