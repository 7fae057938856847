"""Queues work for one grammar process. Sequences' grammars and tokens stay here, so the process can be restarted."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from msgspec import msgpack

from baton.errors import RequestError
from baton.runtime.fork_server import ChildConnection, ForkServer, ProcessEnded
from baton.text.grammar_process import Advance, AdvanceBatch, GrammarBudget, GrammarSource, NextMask

_IDLE_S = 10  # a process with no sequences exits after this long, to free its memory
_ABANDONED_S = 0.25  # grace period for abandoned work, since killing the process makes other sequences start over
_DECODER = msgpack.Decoder(NextMask | None)

# None if the grammar is too costly for the queue, and an error if there is no process.
Outcome = NextMask | RequestError | None


@dataclass(eq=False)
class GrammarSequence:
    source: GrammarSource
    tokens: list[int]
    on_outcome: Callable[[Outcome], None]
    id: int = field(default_factory=count().__next__)
    drafts: list[int] = field(default_factory=list)  # these two are as in `Constraint.propose`
    most_lookahead: int = 0


class GrammarQueue:
    def __init__(
        self, server: ForkServer, budget: GrammarBudget, on_progress: Callable[[], None], *, batch_size: int | None
    ) -> None:
        self._server = server
        self._budget = budget
        self._on_progress = on_progress
        self._batch_size = batch_size
        self._waiting: dict[GrammarSequence, None] = {}
        self._sent: deque[GrammarSequence] = deque()
        self._known: dict[GrammarSequence, int] = {}  # sequences that the process holds -> tokens sent so far
        self._dropped: list[int] = []
        self._has_work = asyncio.Event()
        self._child: ChildConnection | None = None
        self._task: asyncio.Task[None] | None = None

    def submit(self, sequence: GrammarSequence) -> None:
        """Requests the mask after the sequence's tokens. One outcome follows, unless it is dropped first."""
        self._waiting[sequence] = None
        self._has_work.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def precompile(self, source: GrammarSource) -> None:
        sequence: GrammarSequence = GrammarSequence(source, [], lambda _: self.drop(sequence))
        self.submit(sequence)

    def is_waiting(self, sequence: GrammarSequence) -> bool:
        return sequence in self._waiting

    def drop(self, sequence: GrammarSequence) -> None:
        self._waiting.pop(sequence, None)
        if self._known.pop(sequence, None) is not None:
            self._dropped.append(sequence.id)
            self._has_work.set()
            if self._sent:
                asyncio.get_running_loop().call_later(_ABANDONED_S, self._stop_working_on, sequence)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._fail_all("the worker is shutting down")

    def _fail_all(self, reason: str) -> None:
        unanswered = [*self._waiting, *(sequence for sequence in self._sent if sequence in self._known)]
        self._waiting, self._sent, self._known = {}, deque(), {}
        for sequence in unanswered:
            sequence.on_outcome(RequestError(reason, status=503))

    def _stop_working_on(self, sequence: GrammarSequence) -> None:
        if self._child and self._sent and self._sent[0] is sequence:
            self._child.close()

    async def _run(self) -> None:
        while self._waiting:
            try:
                async with self._server.fork() as self._child:
                    with suppress(ProcessEnded, TimeoutError):
                        await self._feed(self._child)
                self._start_over()
            except (RequestError, OSError) as error:
                self._fail_all(f"grammars cannot be followed now: {error}")
            self._on_progress()

    async def _feed(self, child: ChildConnection) -> None:
        child.send(msgpack.encode(self._budget))
        while True:
            if not (self._waiting or self._dropped):
                self._has_work.clear()
                async with asyncio.timeout(None if self._known else _IDLE_S):
                    await self._has_work.wait()
            if child.has_ended:  # it died while idle, so no grammar is to blame
                return
            child.send(msgpack.encode(self._next_batch()))
            while self._sent:
                next_mask = _DECODER.decode(await child.receive())
                if (sequence := self._sent.popleft()) in self._known:
                    sequence.on_outcome(next_mask)
            self._on_progress()

    def _next_batch(self) -> AdvanceBatch:
        """Running sequences plus the newest new one. LIFO order keeps a slow backlog from delaying later requests."""
        chosen = [sequence for sequence in self._waiting if sequence in self._known][: self._batch_size]
        if newest := next((sequence for sequence in reversed(self._waiting) if sequence not in self._known), None):
            chosen.append(newest)
        batch, self._dropped = AdvanceBatch(self._dropped, []), []
        for sequence in chosen:
            known = self._known.get(sequence)
            source = sequence.source if known is None else None
            batch.advances.append(
                Advance(sequence.id, sequence.tokens[known:], source, sequence.drafts, sequence.most_lookahead)
            )
            self._known[sequence] = len(sequence.tokens)
            del self._waiting[sequence]
        self._sent += chosen
        return batch

    def _start_over(self) -> None:
        """Requeues after the process has died. The first unanswered sequence caused that, and fails."""
        known, sent = self._known, self._sent
        self._known, self._sent, self._dropped = {}, deque(), []
        culprit = sent.popleft() if sent else None
        self._waiting |= {sequence: None for sequence in sent if sequence in known}
        if culprit and culprit in known:
            culprit.on_outcome(None)
