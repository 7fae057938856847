"""One try at a request, on one worker or on a pair."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field

import aiohttp
import msgspec

from baton.errors import RequestError, error_message
from baton.http import cluster_key, frames, web
from baton.http.client_stream import SLICE_BYTES
from baton.router.fleet.fleet import Placement
from baton.router.fleet.worker_handle import WorkerHandle
from baton.router.proxy.connector import CheckingConnector, addressee
from baton.router.proxy.history import RequestRecord, WorkerShare

_COPIED_BYTES = 2**10  # of one field

Buffer = bytes | memoryview
Frames = AsyncGenerator[frames.Part | frames.End, None]


@dataclass(frozen=True)
class ForwardedRequest:
    """A request as the router passes it on."""

    path: str
    fields: dict[str, object]
    headers: dict[str, str]
    record: RequestRecord = field(default_factory=RequestRecord)
    owner: str = ""  # as in `Caller`


class Attempts:
    def __init__(self, http: aiohttp.ClientSession, connector: CheckingConnector, key: str | None) -> None:
        """`connector` is that of `http`."""
        self._http = http
        self._connector = connector
        self._key = key
        self._finishing: set[asyncio.Task[frames.End]] = set()

    async def run(self, forwarded: ForwardedRequest, placement: Placement) -> Frames:
        """The parts of the answer, and then exactly one end."""
        fields = forwarded.fields | self._meeting(placement.prefill)
        answering = _WorkerRequest(self._http, placement.answerer, forwarded, fields | {"bootstrap_role": "decode"})
        requests, prefill, reading = [answering], None, None
        prefill_id = placement.prefill.info.instance_id if placement.prefill else ""
        if placement.prefill:
            requests.append(
                _WorkerRequest(
                    self._http, placement.prefill, forwarded, fields | {"bootstrap_role": "prefill", "stream": False}
                )
            )
            reading = WorkerShare(placement.prefill.url, placement.prefill.role)
            prefill = asyncio.create_task(requests[1].ending(reading))
        first = asyncio.create_task(anext(answering.frames))
        try:
            # Prefill may fail before decode has joined it, and then only the router can tell.
            await asyncio.wait(filter(None, (first, prefill)), return_when=asyncio.FIRST_COMPLETED)
            has_prefill_failed = prefill and not first.done() and prefill.result().status != 200
            frame = prefill.result() if prefill and has_prefill_failed else await first
            while isinstance(frame, frames.Part):
                yield frame
                frame = await anext(answering.frames)
            if frame.status == 200:
                forwarded.record.answering = WorkerShare(placement.answerer.url, placement.answerer.role, frame.report)
                forwarded.record.reading = reading
            if frame.status == 200 and prefill:  # its reply is on its way, and closing would waste a connection
                self._finishing.add(prefill)
                prefill.add_done_callback(self._finishing.discard)
            reporter = requests[1] if has_prefill_failed else answering
            if frame.status == 502 and reporter.is_accepted and not all(request.is_accepted for request in requests):
                frame.status = 503  # one worker only tells of the other, which the request never reached
            if frame.status != 200 and placement.prefill and placement.prefill.is_up and not requests[1].is_accepted:
                try:  # decode may have met a stale prefill worker before the router has
                    await self._connector.check(placement.prefill, prefill_id)
                except RequestError as error:
                    frame = failure(error)
            yield frame
        finally:
            # A closed connection is what tells a worker to abort.
            if prefill and prefill not in self._finishing:
                prefill.cancel()
            if not first.cancel():
                await answering.frames.aclose()

    async def refresh(self, placement: Placement) -> None:
        await self._connector.refresh(filter(None, placement))

    def _meeting(self, prefill: WorkerHandle | None) -> dict[str, object]:
        if prefill is None:
            return {}
        host, port = prefill.host, prefill.bootstrap_port
        signature = self._key and cluster_key.sign(self._key, "prefill address", host, port)
        return {
            "bootstrap_host": host,
            "bootstrap_port": port,
            "bootstrap_room": secrets.randbits(63),
            "bootstrap_signature": signature,
        }


def failure(error: RequestError) -> frames.End:
    return frames.End(error.status, msgspec.json.encode(web.error_body(error)))


def _json_pieces(fields: dict[str, object]) -> list[Buffer]:
    """The object's JSON. A long field is not copied, since that would hold up the event loop."""
    long = {name: raw for name, raw in fields.items() if isinstance(raw, msgspec.Raw) and len(raw) > _COPIED_BYTES}
    pieces: list[Buffer] = [b"{"]
    for name, raw in long.items():
        pieces += [msgspec.json.encode(name), b":", memoryview(raw), b","]
    return [*pieces, msgspec.json.encode({name: fields[name] for name in fields if name not in long})[1:]]


async def _slices(pieces: list[Buffer]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), SLICE_BYTES):
            yield bytes(piece[start : start + SLICE_BYTES])
            await asyncio.sleep(0)


class _WorkerRequest:
    """The request to one worker."""

    def __init__(
        self, http: aiohttp.ClientSession, worker: WorkerHandle, forwarded: ForwardedRequest, fields: dict[str, object]
    ) -> None:
        self.is_accepted = False
        self._worker = worker
        self.frames = self._run(http, forwarded, _json_pieces(fields))

    async def ending(self, visit: WorkerShare) -> frames.End:
        async with aclosing(self.frames):
            while isinstance(frame := await anext(self.frames), frames.Part):
                pass
        visit.report = frame.report
        return frame

    async def _run(self, http: aiohttp.ClientSession, forwarded: ForwardedRequest, pieces: list[Buffer]) -> Frames:
        worker, headers, reader = (
            self._worker,
            {**forwarded.headers, "Accept": frames.CONTENT_TYPE},
            frames.FrameReader(),
        )
        size_bytes = sum(map(len, pieces))
        headers["Content-Length"] = str(size_bytes)
        body = b"".join(pieces) if size_bytes <= SLICE_BYTES else _slices(pieces)
        worker.in_flight += 1
        addressee.set(worker)
        try:
            async with await worker.send(http, "POST", forwarded.path, body, headers) as reply:
                self.is_accepted = reply.content_type == frames.CONTENT_TYPE
                while self.is_accepted:
                    async with worker.awaited():
                        if not (data := await reply.content.readany()):
                            raise aiohttp.ServerDisconnectedError
                    for frame in reader.feed(data):
                        if isinstance(frame, frames.End) and frame.status == 500:
                            # It may be about to exit, and a retry there would be spent on a closing connection.
                            worker.mark_down(error_message(frame.body))
                        yield frame
                async with worker.awaited():
                    refusal = frames.End(reply.status, await reply.read())
                yield refusal
        except RequestError as error:
            yield failure(error)
        finally:
            worker.in_flight -= 1
