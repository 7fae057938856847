"""The lifecycle of one API call, the same for HTTP, gRPC and the Python `Engine`."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from baton.api.call import CallContext
from baton.api.metrics import Metrics
from baton.api.reply import Reply
from baton.api.request_log import log_choices
from baton.api.routing_fields import RoutingFields
from baton.core.request import ABORTED
from baton.engine.choice import Choice
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.engine.worker import Worker
from baton.errors import RequestError
from baton.http.access import Caller
from baton.http.access_log import log_request
from baton.http.client_stream import ClientNotReading
from baton.http.drain import Drain
from baton.http.routes import client_ids, shown_ids
from baton.http.seeds import default_seed
from baton.http.sessions import SessionStore
from baton.text.grammar import Matcher

Prepare = Callable[[CallContext], Awaitable[Reply]]
Tokens = AsyncGenerator[tuple[Choice, str], None]

_EXTRA_RESUMED_SEQUENCES = 4096  # allowed beyond the queue's limit


@dataclass(eq=False)
class _ActiveCall:
    caller: Caller
    ids: Sequence[str]  # the client's ids, by which an abort finds the call until it has choices
    on_abort: Callable[[], None]
    choices: Sequence[Choice] = ()
    is_aborted: bool = False
    is_prefill_only: bool = False

    @property
    def owner(self) -> str:
        return self.caller.owner


class Service:
    def __init__(self, worker: Worker, sessions: SessionStore, *, is_shared: bool = True) -> None:
        """A service that is not shared has one caller, who needs no protection from large batches."""
        self.worker = worker
        self.sessions = sessions
        self.metrics = Metrics(worker)
        self.drain = Drain("worker")
        self._is_shared = is_shared
        self._request_numbers = count()
        self._active: set[_ActiveCall] = set()

    def check_health(self) -> None:
        """Raises the reason if a request would be refused."""
        if (stopped := self.worker.stopped).done():
            raise RequestError(stopped.result(), status=503)
        self.drain.check()
        self.worker.gate.check()

    def abort(self, id_prefix: str, caller: Caller) -> None:
        """Aborts the requests whose ids have this prefix, if the caller may abort them."""
        for call in [each for each in self._active if caller.may_abort(each.caller)]:
            ids = [choice.request.id for choice in call.choices] or [f"{each}/" for each in call.ids]
            self.worker.abort(choice for choice in call.choices if choice.request.id.startswith(id_prefix))
            if all(each.startswith(id_prefix) for each in ids):
                call.is_aborted = True
                call.on_abort()

    @asynccontextmanager
    async def run_call(
        self,
        name: str,
        request_id: str,
        routing_fields: RoutingFields,
        prepare: Prepare,
        caller: Caller = Caller(),  # noqa: B008 (it is a tuple)
        on_abort: Callable[[], None] = lambda: None,
        request_prefill: Callable[[], Awaitable[None]] | None = None,
        *,
        is_probe: bool = False,
    ) -> AsyncIterator[tuple[Reply, Tokens]]:
        """Yields the reply and an iterator of its tokens. Leaving the block aborts whatever is unfinished.

        `request_prefill` is called if this worker accepts a router's `SplitOffer`.
        """
        started_s = time.monotonic()
        outcome = "the client left" if routing_fields.relay_created is None else "the router closed the connection"
        status, is_logged, model = ABORTED, routing_fields.log_metrics is not False, self.worker.model
        if routing_fields.relay_seed is None:
            number = -1 if is_probe else next(self._request_numbers)  # so that health checks change no answer
            routing_fields = replace(routing_fields, relay_seed=default_seed(model.config.random_seed, number))
        self.drain.active += 1
        resources, active = ExitStack(), _ActiveCall(caller, client_ids(routing_fields.rid, request_id), on_abort)
        self._active.add(active)
        try:
            call, reply, bootstrap_infos = await self._admit(request_id, routing_fields, prepare, active, resources)
            if bootstrap_infos and routing_fields.relay_split_offer and request_prefill:
                await request_prefill()
            is_counted = is_logged and not call.prefill_only  # or both workers would count it
            async with aclosing(
                self._tokens(reply, bootstrap_infos, routing_fields.replica, started_s, is_counted)
            ) as tokens:
                yield reply, tokens
            status, outcome = 200, _summary(reply.choices)
        except RequestError as error:
            status, outcome = error.status, f"{error.status} {error.message!r}"
            raise
        except ClientNotReading as error:
            outcome = str(error)
            raise
        except ConnectionError:
            raise
        except Exception as error:
            status, outcome = 500, f"500 {type(error).__name__}"
            raise
        finally:
            self._active.remove(active)
            resources.close()
            self.drain.active -= 1
            if is_logged:
                duration_s = time.monotonic() - started_s
                log_request(name, request_id, shown_ids(routing_fields.rid), status, outcome, duration_s)
            if model.config.log_requests and not (is_probe or active.is_prefill_only):
                log_choices(model, request_id, active.choices)

    async def _admit(
        self,
        request_id: str,
        routing_fields: RoutingFields,
        prepare: Prepare,
        active: _ActiveCall,
        resources: ExitStack,
    ) -> tuple[CallContext, Reply, list[BootstrapInfo]]:
        worker, role = self.worker, self.worker.role
        first_bootstrap = routing_fields.bootstrap_infos(1, role)
        prefill_only = active.is_prefill_only = bool(first_bootstrap) and first_bootstrap[0].side == "prefill"
        sessions, tenant = self.sessions[active.owner], active.caller.tenant
        call = CallContext(
            worker.model, sessions, request_id, routing_fields, prefill_only, self._is_shared, tenant, resources
        )
        try:
            self.drain.check()
            worker.gate.check(is_split=bool(first_bootstrap))
            self._check_queue(1, active, routing_fields)
            reply = await prepare(call)
            if active.is_aborted:
                raise RequestError("the request was aborted", status=ABORTED)
            active.choices = reply.choices
            self._check_queue(len(reply.choices), active, routing_fields)
            bootstrap_infos = routing_fields.bootstrap_infos(len(reply.choices), role)
            return call, reply, bootstrap_infos or self._split_if_long(reply.choices, routing_fields)
        except (RequestError, asyncio.CancelledError) as error:
            if first_bootstrap:
                gone = RequestError("the request's connection to the other worker was closed", status=502)
                worker.refuse(
                    first_bootstrap[0], routing_fields.replica, error if isinstance(error, RequestError) else gone
                )
            raise

    def _check_queue(self, arriving: int, active: _ActiveCall, routing_fields: RoutingFields) -> None:
        model = self.worker.model
        limit = model.config.max_queued_requests
        room = len(self.worker.loops) * model.sizes.max_running_requests + limit
        # A resumed request's client is mid-answer, and the surviving workers are fullest just after a failure.
        if routing_fields.relay_resume:
            room += _EXTRA_RESUMED_SEQUENCES
        if not self._is_shared or self.worker.request_count + arriving <= room:
            return
        # A key with less than an equal share gets in even so, or one key could shut out the others.
        others = [call for call in self._active if call is not active and call.choices]
        own = sum(not choice.finish for call in others if call.owner == active.owner for choice in call.choices)
        other_keys = {call.owner for call in others} - {active.owner}
        if not other_keys or own + arriving > room // (len(other_keys) + 1):
            can_never_fit = arriving > room
            message = f"the queue's limit of {limit} requests (--max-queued-requests) is reached"
            raise RequestError(message, status=400 if can_never_fit else 503)

    def _split_if_long(self, choices: Sequence[Choice], routing_fields: RoutingFields) -> list[BootstrapInfo]:
        """Accepts the router's `SplitOffer`, if there is one and the prompts have too many uncached tokens.

        A local prefill saves a handoff, but stalls this worker's streams for as long as it takes.
        """
        requests, offer = [choice.request for choice in choices], routing_fields.relay_split_offer
        loop = self.worker.loop_for(requests[0], routing_fields.replica)  # raises for an unknown data-parallel rank
        if offer is None or loop.core.can_prefill(requests, offer.max_uncached_tokens):
            return []
        self.worker.gate.check(is_split=True)
        return routing_fields.accepting(offer).bootstrap_infos(len(choices), "decode")

    async def _tokens(
        self,
        reply: Reply,
        bootstrap_infos: Sequence[BootstrapInfo],
        replica: int | None,
        started_s: float,
        is_counted: bool,
    ) -> Tokens:
        latest_s = [started_s] * len(reply.choices)
        try:
            async with aclosing(self.worker.generate(reply.choices, bootstrap_infos, replica)) as tokens:
                async for choice, text in tokens:
                    if is_counted and not choice.is_replaying:
                        now_s = time.monotonic()
                        self.metrics.count_output(choice, now_s - latest_s[choice.index], now_s - started_s)
                        latest_s[choice.index] = now_s
                    if choice.finish:
                        if isinstance(choice.request.constraint, Matcher):
                            choice.request.constraint.check()
                        reply.finished(choice)
                    await reply.advance(choice, text)
                    yield choice, text
        except RequestError as error:
            if bootstrap_infos and error.status in (502, 504):
                self.metrics.failed_transfers.inc()
            raise
        finally:
            if is_counted:
                self.metrics.aborted_requests.inc(sum(choice.finish in (None, "abort") for choice in reply.choices))


def _summary(choices: Sequence[Choice]) -> str:
    endings = ", ".join(sorted({choice.finish or "failed" for choice in choices}))
    tokens_in = sum(len(choice.request.prompt) for choice in choices)
    return f"{tokens_in} tokens in, {sum(len(choice.tokens) for choice in choices)} out, {endings}"
