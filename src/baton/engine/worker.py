"""A worker as its front ends see it: give it choices to make, and read them as they grow."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from baton.config import Role
from baton.core.pages import PagePool
from baton.core.request import ABORTED, Failure, Output
from baton.core.scheduler import Limits
from baton.core.tails import TailPool
from baton.core.worker import Core, Pause
from baton.engine.choice import Choice, Meeting
from baton.engine.link import Hello, Link
from baton.engine.loop import EngineLoop, Listener
from baton.engine.model import LoadedModel
from baton.engine.peers import PeerSettings
from baton.errors import RequestError
from baton.fingerprint import describe_mismatch

_POLL_S = 0.005


class Worker:
    def __init__(self, model: LoadedModel, settings: PeerSettings) -> None:
        self.model = model
        self.instance_id = uuid.uuid4().hex
        self.role = self.launch_role = settings.role.role
        config, sizes = model.config, model.sizes
        tails = TailPool(sizes.tail_shape, sizes.pool.tail_count) if sizes.tail_shape else None
        pool = PagePool(sizes.pool.page_count, config.page_size, caching=not config.disable_radix_cache, tails=tails)
        limits = Limits(
            sizes.max_running_requests,
            sizes.chunk_tokens,
            1 if config.disable_overlap_schedule else 2,
            config.schedule_policy,
        )
        self.core = Core(pool, limits, model.checkpoint.vocab_size)
        self._hello = Hello(model.fingerprint, model.runner.numerics_id)
        self.loop = EngineLoop(self.core, model.runner, sizes.pool, self._hello, settings, config.watchdog_timeout)

    @property
    def disaggregation_mode(self) -> str:
        return "null" if self.role == "unified" else self.role

    async def set_role(self, role: Role) -> None:
        """Each request says which part it wants played, so those under way are not affected."""
        await self.loop.peers.prepare_for(role)
        self.role = role

    def close(self) -> None:
        """Give back the backend's threads and memory, once the loop has stopped."""
        self.loop.peers.release_memory()
        self.model.runner.close()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.loop.peers.close)
            stack.callback(self.loop.stop, "the worker is shutting down")
            await self.loop.peers.prepare_for(self.role)
            yield

    async def generate(
        self, choices: Sequence[Choice], meetings: Sequence[Meeting] = ()
    ) -> AsyncGenerator[tuple[Choice, str], None]:
        """Yield a choice and its new text for each token. Closing the generator aborts what is unfinished."""
        outputs: asyncio.Queue[Output | Failure] = asyncio.Queue()
        unfinished: dict[str, Choice] = {}
        ending = RequestError("the request's connection to the other worker was closed", status=502)
        try:
            for choice in choices:
                await self._submit(choice, meetings[choice.index] if meetings else None, outputs.put_nowait)
                unfinished[choice.request.id] = choice
            while unfinished:
                output = await outputs.get()
                if output.request_id not in unfinished:  # it ran on a little past its stop string
                    continue
                if isinstance(output, Failure) and output.status != ABORTED:
                    raise RequestError(output.message, status=output.status)
                choice = unfinished[output.request_id]
                for each in [None] if isinstance(output, Failure) else choice.with_replay(output):
                    text = choice.abort() if each is None else choice.push(each)
                    if choice.finish:
                        del unfinished[output.request_id]
                        self.loop.abort(output.request_id, "a stop string has ended the answer", 200)
                    yield choice, text
                    if choice.finish:
                        break
        except RequestError as error:
            ending = error
            raise
        finally:
            for request_id in unfinished:
                self.loop.abort(request_id, ending.message, ending.status)

    def abort(self, id_prefix: str) -> None:
        for request_id in [request_id for request_id in self.loop.request_ids if request_id.startswith(id_prefix)]:
            self.loop.abort(request_id, "the request was aborted", ABORTED)

    async def pause(self, pause: Pause) -> None:
        """Return once no step is running. The watchdog bounds the wait."""
        self.core.set_pause(pause)
        self.loop.advance_soon()
        await asyncio.sleep(0)
        while self.core.steps_in_flight and self.core.stats().is_paused and not self.loop.stopped.done():
            await asyncio.sleep(_POLL_S)

    def resume(self) -> None:
        self.core.set_pause(None)
        self.loop.advance_soon()

    async def flush_cache(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for a moment with no request."""
        deadline = time.monotonic() + timeout_s
        while not self.core.flush_cache():
            # The step that runs on past an answer's end holds pages too, and the client cannot know of it.
            if self.loop.stopped.done() or (self.loop.request_ids and time.monotonic() >= deadline):
                raise RequestError("the cache was not flushed, because requests are running or waiting")
            await asyncio.sleep(_POLL_S)

    def refuse(self, meeting: Meeting, error: RequestError) -> None:
        """Tell the other worker of a split request why this one will not serve it, or it would wait."""
        if meeting.side == "prefill":
            self.core.refuse_prefill(meeting.room, error.message, error.status, time.monotonic())
            self.loop.advance_soon()
        else:
            self.loop.peers.spawn(self._refuse_remotely(meeting, error))

    async def _submit(self, choice: Choice, meeting: Meeting | None, listener: Listener) -> None:
        request = choice.request
        link = await self._paired_link(meeting) if meeting and meeting.side == "decode" else None
        self.loop.listen(request.id, listener)
        if meeting is None:
            self.core.submit(request)
        elif link is None:
            self.core.submit_prefill(request, meeting.room, time.monotonic())
        else:
            self.core.submit_decode(request, link.name, meeting.room, time.monotonic())

    async def _paired_link(self, meeting: Meeting) -> Link:
        link = await self.loop.peers.link_to(meeting)
        if mismatch := describe_mismatch(link.peer_hello.fingerprint, self._hello.fingerprint):
            error = RequestError(mismatch, status=502)
            self.refuse(meeting, error)
            raise error
        return link

    async def _refuse_remotely(self, meeting: Meeting, error: RequestError) -> None:
        with suppress(RequestError):  # a prefill worker that cannot be reached is not waiting
            link = await self.loop.peers.link_to(meeting)
            self.core.refuse_decode(link.name, meeting.room, error.message, error.status)
            self.loop.advance_soon()
