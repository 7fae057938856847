"""One attempt at a request, on one worker or on a prefill-decode pair."""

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
from baton.router.proxy.connector import CheckingConnector, target_worker
from baton.router.proxy.history import RequestRecord, WorkerShare

_COPIED_BYTES = 2**10  # a longer field is sent as a view of the client's body

Buffer = bytes | memoryview
Frames = AsyncGenerator[frames.Part | frames.End, None]


@dataclass(frozen=True)
class ForwardedRequest:
    """A request as the router forwards it to workers."""

    path: str
    fields: dict[str, object]
    headers: dict[str, str]
    record: RequestRecord = field(default_factory=RequestRecord)
    owner: str = ""  # as in `Caller`


class _WorkerRequest:
    """The HTTP request to one worker. It is sent when `frames` is first read."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        worker: WorkerHandle,
        forwarded: ForwardedRequest,
        extra_fields: dict[str, object],
    ) -> None:
        self.worker = worker
        self.share = WorkerShare(worker.url, worker.role)
        self.is_accepted = False
        self.has_replied = asyncio.Event()  # or has failed, so `is_accepted` is final
        self.frames = self._run(http, forwarded, _json_pieces(forwarded.fields | extra_fields))

    async def end(self) -> frames.End:
        """Discards the parts, and returns the last frame."""
        async with aclosing(self.frames):
            while not isinstance(frame := await anext(self.frames), frames.End):
                pass
        return frame

    async def _run(
        self, http: aiohttp.ClientSession, forwarded: ForwardedRequest, pieces: list[Buffer]
    ) -> AsyncGenerator[frames.Part | frames.NeedsPrefill | frames.End, None]:
        worker, reader = self.worker, frames.FrameReader()
        headers = {**forwarded.headers, "Accept": frames.CONTENT_TYPE}
        size_bytes = sum(map(len, pieces))
        headers["Content-Length"] = str(size_bytes)
        body = b"".join(pieces) if size_bytes <= SLICE_BYTES else _slices(pieces)
        worker.in_flight += 1
        target_worker.set(worker)
        try:
            async with await worker.send(http, "POST", forwarded.path, body, headers) as reply:
                self.is_accepted = reply.content_type == frames.CONTENT_TYPE
                self.has_replied.set()
                while self.is_accepted:
                    async with worker.awaited():
                        if not (data := await reply.content.readany()):
                            raise aiohttp.ServerDisconnectedError
                    for frame in reader.feed(data):
                        if isinstance(frame, frames.End):
                            self.share.report = frame.report
                            if frame.status == 500:  # the worker may be about to exit, so a retry must go elsewhere
                                worker.mark_down(error_message(frame.body))
                        yield frame
                async with worker.awaited():
                    refusal = frames.End(reply.status, await reply.read())
                yield refusal
        except RequestError as error:
            self.has_replied.set()
            yield error_frame(error)
        finally:
            self.has_replied.set()
            worker.in_flight -= 1


class Attempts:
    def __init__(self, http: aiohttp.ClientSession, connector: CheckingConnector, key: str | None) -> None:
        """`connector` must be the one that `http` uses."""
        self._http = http
        self._connector = connector
        self._key = key
        self._finishing: set[asyncio.Task[frames.End]] = set()

    async def run(
        self, forwarded: ForwardedRequest, placement: Placement, threshold_tokens: int | None = None
    ) -> Frames:
        """Yields the parts of the answer, and then exactly one end.

        Without `threshold_tokens`, both workers of a pair get the request at once. With it, the decode worker chooses
        whether to split, and the prefill worker gets the request only after a `NeedsPrefill` frame.
        """
        prefill_worker, bootstrap = placement.prefill, self._bootstrap_fields(placement.prefill)
        is_offer = prefill_worker is not None and threshold_tokens is not None
        offer = {"relay_split_offer": bootstrap | {"max_uncached_tokens": threshold_tokens}}
        decode = _WorkerRequest(
            self._http,
            placement.generator,
            forwarded,
            {"bootstrap_role": "decode", **(offer if is_offer else bootstrap)},
        )
        prefill_id = prefill_worker.info.instance_id if prefill_worker else ""
        async with aclosing(decode.frames):  # a closed connection tells a worker to abort
            if prefill_worker is None or is_offer:
                while isinstance(frame := await anext(decode.frames), frames.Part):
                    yield frame
                if isinstance(frame, frames.End):
                    if frame.status == 200:
                        forwarded.record.decode_share = decode.share
                    yield frame
                    return
            assert prefill_worker is not None
            fields = bootstrap | {"bootstrap_role": "prefill", "stream": False}
            prefill = _WorkerRequest(self._http, prefill_worker, forwarded, fields)
            async with aclosing(self._run_split(forwarded.record, decode, prefill, prefill_id)) as received:
                async for frame in received:
                    yield frame

    async def _run_split(
        self, record: RequestRecord, decode: _WorkerRequest, prefill: _WorkerRequest, prefill_id: str
    ) -> Frames:
        prefill_end, first = asyncio.create_task(prefill.end()), asyncio.create_task(anext(decode.frames))
        try:
            # Prefill may fail before decode has joined it, and then only the router sees the failure.
            await asyncio.wait((first, prefill_end), return_when=asyncio.FIRST_COMPLETED)
            has_prefill_failed = not first.done() and prefill_end.result().status != 200
            frame = prefill_end.result() if has_prefill_failed else await first
            while isinstance(frame, frames.Part):
                yield frame
                frame = await anext(decode.frames)
            assert isinstance(frame, frames.End)
            if frame.status == 200:
                record.decode_share, record.prefill_share = decode.share, prefill.share
                self._finishing.add(prefill_end)  # its reply is on its way, and closing would waste a connection
                prefill_end.add_done_callback(self._finishing.discard)
                yield frame
            else:
                yield await self._diagnose(frame, decode, prefill, prefill_id, has_prefill_failed)
        finally:
            if prefill_end not in self._finishing:
                prefill_end.cancel()
            if first.cancel():  # the generator cannot be closed while this task is still inside it
                await asyncio.wait([first])

    async def _diagnose(
        self, end: frames.End, decode: _WorkerRequest, prefill: _WorkerRequest, prefill_id: str, is_from_prefill: bool
    ) -> frames.End:
        """Tells a failed handoff (502) from a request that one of the workers never took on (503)."""
        reporter, other = (prefill, decode) if is_from_prefill else (decode, prefill)
        if end.status == 502 and reporter.is_accepted:
            await other.has_replied.wait()  # a handoff can fail before the other worker has prepared the prompt
            if not other.is_accepted:
                end.status = 503
        if prefill.worker.is_up and not prefill.is_accepted:
            try:  # decode may have reached a restarted prefill worker before the router has
                await self._connector.check(prefill.worker, prefill_id)
            except RequestError as error:
                return error_frame(error)
        return end

    async def refresh(self, placement: Placement) -> None:
        await self._connector.refresh(filter(None, placement))

    def _bootstrap_fields(self, prefill: WorkerHandle | None) -> dict[str, object]:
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


def error_frame(error: RequestError) -> frames.End:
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
