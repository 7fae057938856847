"""Getting a request its whole answer, whatever becomes of the workers.

The router notes the token behind each event. If a try fails, the next one names those tokens as output already
made. Since answers are exact, the new worker goes on just as the lost one would have.
"""

import asyncio
import logging
import time
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from baton import frames
from baton.config import RouterConfig
from baton.errors import RequestError, error_message
from baton.fingerprint import Fingerprint
from baton.router.affinity import prompt_chunks
from baton.router.attempt import Attempts, Frames, Outbound, failure
from baton.router.fleet import Fleet, Placement, Wish
from baton.routes import ID_HEADER

logger = logging.getLogger(__name__)

_UNAVAILABLE = 503  # the worker did not take the request on
_LOST = (500, 502, 504)  # it did, and then failed
_WORKER_WAIT_S = 5.0  # time for a worker to be restarted
_WORKER_POLL_S = 0.02


@dataclass
class _Progress:
    choices: dict[int, frames.Resumed] = field(default_factory=dict)
    parts: int = 0
    identity: Fingerprint | None = None

    def note(self, part: frames.Part, placement: Placement) -> None:
        if (choice := self.choices.get(part.choice)) is None:
            choice = self.choices[part.choice] = frames.Resumed([], 0, part.cached_tokens, part.transferred_tokens)
            self.identity = placement.answerer.identity
        choice.tokens += () if part.token is None else (part.token,)
        choice.outputs += 1
        self.parts += 1


class Relay:
    def __init__(self, attempts: Attempts, fleet: Fleet, config: RouterConfig) -> None:
        self._attempts = attempts
        self._fleet = fleet
        self._config = config

    async def answer(self, outbound: Outbound, *, needs_decode: bool = True, must_split: bool = False) -> Frames:
        """The parts of the answer, and then exactly one end."""
        progress, chunks = _Progress(), prompt_chunks(outbound.fields)
        avoided: set[Placement] = set()
        end: frames.End | None = None
        fruitless_tries = 0
        while True:
            try:
                placement = await self._place(Wish(chunks, avoided, progress.identity, must_split), avoided)
            except RequestError as error:
                yield end or failure(error)
                return
            parts_before = progress.parts
            resumed = replace(outbound, fields=outbound.fields | {"relay_resume": progress.choices})
            async with aclosing(self._try(resumed, placement, needs_decode, must_split)) as received:
                while isinstance(frame := await anext(received), frames.Part):
                    progress.note(frame, placement)
                    yield frame
            end = frame
            if progress.parts > parts_before:
                avoided.clear()
            elif end.status in _LOST:
                fruitless_tries += 1
            if end.status not in (_UNAVAILABLE, *_LOST) or fruitless_tries > self._config.retry_max_retries:
                yield end
                return
            if end.status == _UNAVAILABLE:
                avoided.add(placement)
            else:
                request_id, reason = outbound.headers.get(ID_HEADER), error_message(end.body)
                logger.warning("request %s is to be resumed after %d tokens: %r", request_id, progress.parts, reason)
                if placement.prefill and placement.prefill.is_up and placement.answerer.is_up:
                    self._fleet.suspect(placement)

    async def _try(self, outbound: Outbound, placement: Placement, needs_decode: bool, must_split: bool) -> Frames:
        answerer, prefill = placement
        tries = [(outbound, placement)]
        if not needs_decode:
            tries = [(outbound, Placement(prefill or answerer, None))]
        elif prefill and self._config.handoff == "auto" and not must_split:
            # Only the decode worker knows the prompt's tokens and its own cache, so it is asked first.
            fields = outbound.fields | {"relay_uncached_limit": self._config.handoff_threshold}
            tries.insert(0, (replace(outbound, fields=fields), Placement(answerer, None)))
        for each in tries:
            async with aclosing(self._attempts.run(*each)) as received:
                async for frame in received:
                    if isinstance(frame, frames.End) and frame.status == frames.NEEDS_SPLIT:
                        break
                    yield frame

    async def _place(self, wish: Wish, avoided: set[Placement]) -> Placement:
        deadline = time.monotonic() + _WORKER_WAIT_S
        while (placement := self._fleet.place(wish)) is None:
            try:
                self._fleet.answerers()
            except RequestError:
                if time.monotonic() > deadline or all(member.is_up for member in self._fleet.members):
                    raise
            else:
                raise RequestError("no worker will take the request", status=_UNAVAILABLE)
            avoided.clear()  # whichever comes back is a new chance
            await asyncio.sleep(_WORKER_POLL_S)
        return placement
