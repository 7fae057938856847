"""Failover: retries a request on other workers until its answer is complete.

The router records the token behind each event. If an attempt fails, the next one sends those tokens as output that is
already generated. Answers are exact, so the new worker continues just as the lost one would have.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace

import msgspec

from baton.config import RouterConfig
from baton.core.request import ABORTED
from baton.errors import RequestError, error_message
from baton.http import frames
from baton.http.fingerprint import Fingerprint
from baton.http.routes import ID_HEADER
from baton.router.fleet.affinity import estimate_tokens, prompt_chunks
from baton.router.fleet.fleet import Decision, Fleet, Placement, PlacementQuery
from baton.router.fleet.gate import GateTicket, RouterGate
from baton.router.fleet.workload import PlacedRequest
from baton.router.proxy.attempt import Attempts, ForwardedRequest, Frames, error_frame
from baton.runtime.notifier import wait_for_any

logger = logging.getLogger(__name__)

_UNAVAILABLE = 503  # the worker did not accept the request
_LOST = (500, 502)  # the worker accepted it, and then failed
_MAX_REFUSED_ATTEMPTS = 32
_WORKER_WAIT_S = 5.0
_RESTART_WAIT_S = 120.0  # for a request whose worker was lost, if `baton up` is starting that worker again
_PROBE_WAIT_S = 0.4  # time for health checks to show why workers have refused


@dataclass(eq=False)
class _Progress:
    ticket: GateTicket
    choices: dict[int, frames.Resumed] = field(default_factory=dict)
    parts: int = 0
    has_started_over: bool = False
    adapters: Sequence[str] = ()
    identity: Fingerprint | None = None
    reported_end: frames.End | None = None  # a lost worker explains more than the refusals that follow it
    # These three are reset whenever an attempt generates a token.
    avoided: set[Placement] = field(default_factory=set)
    failed_attempts: int = 0
    refused_attempts: int = 0

    def note(self, part: frames.Part, identity: Fingerprint) -> None:
        if (choice := self.choices.get(part.choice)) is None:
            choice = self.choices[part.choice] = frames.Resumed([], 0, part.cached_tokens, part.transferred_tokens)
            self.identity = identity
        choice.tokens += () if part.token is None else (part.token,)
        choice.outputs += 1
        self.parts += 1

    @property
    def may_start_over(self) -> bool:
        """A request restarts at most once, so one that crashes workers cannot move between models for ever."""
        return bool(self.parts) and not self.avoided and not self.has_started_over

    def start_over(self) -> None:
        self.choices.clear()
        self.parts, self.identity, self.has_started_over = 0, None, True


class Failover:
    def __init__(self, attempts: Attempts, fleet: Fleet, gate: RouterGate, config: RouterConfig) -> None:
        self._attempts = attempts
        self.fleet = fleet
        self._gate = gate
        self._config = config
        self._final_retry = asyncio.Lock()

    async def answer(
        self, forwarded: ForwardedRequest, ticket: GateTicket, *, needs_decode: bool = True, must_split: bool = False
    ) -> Frames:
        """Yields the parts of the answer, and then exactly one end."""
        progress = _Progress(ticket)
        own_fields = {"relay_resume": progress.choices, "relay_slo": self._config.slo}
        try:
            while True:
                if not progress.parts:  # until then, any version of the model will do
                    await self._gate.enter(ticket)
                async with AsyncExitStack() as whole_attempt, AsyncExitStack() as first_token:
                    if 0 < progress.failed_attempts == self._config.retry_max_retries:
                        # Final retries run one at a time, so a request that crashes its worker cannot fail others.
                        await first_token.enter_async_context(self._final_retry)
                    placement, threshold_tokens, placed = await self._place(
                        forwarded, progress, must_split, needs_decode
                    )
                    placed.start(now_s := time.monotonic())
                    whole_attempt.callback(_end, placed)
                    forwarded.record.generator_url = placement.generator.url
                    forwarded.record.prefill_url = placement.prefill.url if placement.prefill else ""
                    waited_s = {"relay_waited_s": now_s - (forwarded.record.started_s or now_s)}
                    resumed = replace(forwarded, fields=forwarded.fields | own_fields | waited_s)
                    parts_before, identity = progress.parts, placement.generator.identity(progress.adapters)
                    async with aclosing(self._attempt(resumed, placement, needs_decode, threshold_tokens)) as received:
                        first = anext(received)
                        if not (frame := await (first if progress.parts else ticket.unless_recalled(first))):
                            continue
                        await first_token.aclose()
                        while isinstance(frame, frames.Part):
                            progress.note(frame, identity)
                            placed.note_token(time.monotonic())
                            yield frame
                            frame = await anext(received)
                if progress.reported_end is None or frame.status != _UNAVAILABLE:
                    progress.reported_end = frame
                if not self._should_retry(forwarded, placement, progress, frame, progress.parts > parts_before):
                    yield frame
                    return
                forwarded.record.retries += 1
                forwarded.record.failovers += frame.status in _LOST
        except RequestError as error:
            yield (
                error_frame(error)
                if progress.ticket.is_aborted or progress.reported_end is None
                else progress.reported_end
            )
        finally:
            self._gate.leave(ticket)

    def _should_retry(
        self, forwarded: ForwardedRequest, placement: Placement, progress: _Progress, end: frames.End, made_tokens: bool
    ) -> bool:
        if made_tokens:
            progress.avoided.clear()
            progress.failed_attempts = progress.refused_attempts = 0
        if end.status == _UNAVAILABLE:
            if all(map(self.fleet.is_ready, filter(None, placement))):  # a worker that is down may come back
                progress.avoided.add(placement)
            for worker in filter(None, placement):  # it may have begun to drain, and then others take its place
                worker.probe_soon()
            progress.refused_attempts += 1
            return progress.refused_attempts < _MAX_REFUSED_ATTEMPTS
        progress.failed_attempts += not made_tokens
        if end.status not in _LOST or progress.failed_attempts > self._config.retry_max_retries:
            return False
        request_id, reason = forwarded.headers.get(ID_HEADER), error_message(end.body)
        logger.warning("request %s is to be resumed after %d tokens: %r", request_id, progress.parts, reason)
        if placement.prefill and placement.prefill.is_up and placement.generator.is_up:
            self.fleet.suspect(placement)
        return True

    def _attempt(
        self, forwarded: ForwardedRequest, placement: Placement, needs_decode: bool, threshold_tokens: int | None
    ) -> Frames:
        if not needs_decode:
            return self._attempts.run(forwarded, Placement(placement.prefill or placement.generator, None))
        return self._attempts.run(forwarded, placement, threshold_tokens)

    async def _place(
        self, forwarded: ForwardedRequest, progress: _Progress, must_split: bool, needs_decode: bool
    ) -> Decision:
        tokens = estimate_tokens(forwarded.fields) + progress.parts if needs_decode else 0
        started_s, chunks, wait_limit_s = time.monotonic(), None, _WORKER_WAIT_S
        while not progress.ticket.is_aborted:
            adapters = progress.adapters if progress.parts else self.fleet.adapters_among(progress.ticket.adapters)
            if chunks is None or adapters != progress.adapters:
                # None means that the flag is unset, and such a worker still salts when the router has several keys.
                is_salted = any(worker.info.cache_salt_from_api_key is not False for worker in self.fleet.workers)
                progress.adapters = adapters
                chunks = prompt_chunks(forwarded.fields, [*adapters, forwarded.owner] if is_salted else adapters)
            arrival_s = forwarded.record.started_s or started_s
            query = PlacementQuery(chunks, progress.avoided, progress.identity, must_split, adapters, tokens, arrival_s)
            if decision := self.fleet.place(query, time.monotonic()):
                if not query.identity or await self._still_matches(decision.placement, query):
                    return decision
            elif progress.may_start_over and not _is_streamed(forwarded) and self.fleet.can_serve:
                progress.start_over()  # its model is gone, and its client has seen nothing yet
                continue
            waited_s = time.monotonic() - started_s
            has_fresh_health = waited_s > _PROBE_WAIT_S or not progress.avoided
            if has_fresh_health and not progress.parts and self.fleet.can_serve:
                raise RequestError("no worker will take the request", status=_UNAVAILABLE)
            if (progress.parts or progress.failed_attempts) and any(each.is_restarting for each in self.fleet.workers):
                wait_limit_s = _RESTART_WAIT_S
            if waited_s > wait_limit_s or (has_fresh_health and not decision and self._is_all_serving()):
                self.fleet.generators()  # raises with the reason, if there is a better one
                raise RequestError("no worker with its model can go on with the request", status=_UNAVAILABLE)
            if progress.avoided and not self.fleet.can_serve:
                progress.avoided.clear()  # whichever worker comes back deserves a new attempt
            elif not decision and (progress.parts or not self._gate.is_closed_to(progress.ticket)):
                remaining_s = (wait_limit_s if has_fresh_health else _PROBE_WAIT_S) - waited_s
                await wait_for_any(self.fleet.changed, progress.ticket.interrupted, timeout_s=remaining_s)
            if not progress.parts:  # a model change may be waiting for this request to leave the gate
                await self._gate.enter(progress.ticket)
        raise RequestError("the request was aborted", status=ABORTED)

    async def _still_matches(self, placement: Placement, query: PlacementQuery) -> bool:
        """A worker that was updated directly since its last health check must not continue another model's answer."""
        await self._attempts.refresh(placement)
        return all(each.is_up and each.identity(query.adapters) == query.identity for each in filter(None, placement))

    def _is_all_serving(self) -> bool:
        return all(map(self.fleet.is_serving, self.fleet.workers))


def _end(placed: PlacedRequest) -> None:
    placed.end(time.monotonic())


def _is_streamed(forwarded: ForwardedRequest) -> bool:
    return msgspec.json.encode(forwarded.fields.get("stream")).strip() == b"true"
