"""Sending a trace to a server in an open loop: no request waits for the answer to another."""

import asyncio
import json
import re
import secrets
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

from baton.bench.goodput import Outcome
from baton.bench.timed_request import completion_body
from baton.bench.trace import TraceRequest, prompt_token_ids
from baton.bench.trace_cells import MAX_TOKENS
from baton.errors import RequestError, SetupError, error_message
from baton.http.client import TIMEOUT_S, Client, ends_stream, read_event
from baton.runtime import net

TOO_LONG = "too long for the server"

_PATH = "/v1/completions"
_MAX_OPEN_REQUESTS = 10_000
_MAX_CAUSES = 20
_SAYS_TOO_LONG = re.compile(r"context (length|size|window)|too long|KV pool|maximum (model )?length", re.IGNORECASE)


class Replay:
    """One run on one server. What it has measured stays when it is cancelled."""

    def __init__(self, client: Client, requests: Sequence[TraceRequest]) -> None:
        self.url = client.url
        self.model = client.model_name()
        self.outcomes: list[Outcome] = []
        self.latest_send_s = 0.0
        self._client = client
        self._requests = requests
        self._seed = secrets.randbits(48)  # new for every run and server, or a cache would hold the prompts already
        self._causes: set[str] = set()
        self._start_s = 0.0

    @property
    def unfinished(self) -> int:
        return len(self._requests) - len(self.outcomes)

    def warm_up(self) -> None:
        """Also finds a server that can answer nothing, before a whole trace is spent on it."""
        prompt = "Hello" if self._requests[0].text else prompt_token_ids(TraceRequest(-1, 0, 16, 8), self._seed)
        try:
            list(self._client.stream(_PATH, completion_body(self.model, prompt, 8)))
        except RequestError as error:
            raise SetupError(f"a short request to {self.url}{_PATH} failed: {_printable(error.message)}") from None

    async def run(self, on_outcome: Callable[[], None]) -> None:
        async def send(request: TraceRequest, body: bytes) -> None:
            self.outcomes.append(await self._send(session, request, body))
            on_outcome()

        # A kept connection may be closed by the server just as it is used, which would count as a failure.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._client.tls or True)
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_S)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._client.headers) as session,
            asyncio.TaskGroup() as senders,
        ):
            self._start_s = time.perf_counter()
            for sent, request in enumerate(self._requests):
                body = self._body(request)  # built before the request is due
                await asyncio.sleep(0)
                while (wait_s := request.arrival_s - self._now_s()) > 0:
                    await asyncio.sleep(wait_s)
                if body and sent - len(self.outcomes) < _MAX_OPEN_REQUESTS:
                    senders.create_task(send(request, body))
                else:
                    cause = f"{_MAX_OPEN_REQUESTS:,} requests were open" if body else "the prompt is too long"
                    self.outcomes.append(Outcome(request.arrival_s, 0, 0, (), f"not sent: {cause}"))
                    on_outcome()

    def _body(self, request: TraceRequest) -> bytes | None:
        if request.prompt_tokens > MAX_TOKENS:
            return None
        prompt = f"{self._seed:x}\n{request.text}" if request.text else prompt_token_ids(request, self._seed)
        return json.dumps(completion_body(self.model, prompt, request.output_tokens)).encode()

    async def _send(self, session: aiohttp.ClientSession, request: TraceRequest, body: bytes) -> Outcome:
        self.latest_send_s = max(self.latest_send_s, self._now_s() - request.arrival_s)
        try:
            async with session.post(self.url + _PATH, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise RequestError(error_message(await response.content.read(1 << 16)), status=response.status)
                return await self._read(response, request)
        except RequestError as error:
            is_too_long = error.status == 413 or (error.status != 429 and _SAYS_TOO_LONG.search(error.message))
            # Without its numbers, a message is the same for all requests that fail alike.
            message = re.sub(r"\d+", "N", _printable(error.message))
            cause = TOO_LONG if is_too_long else f"error {error.status}: {message}"
        except aiohttp.ClientPayloadError:
            cause = "the stream broke off"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            cause = f"connection failed: {_printable(net.describe(error))}"
        return self._failed(request, cause)

    async def _read(self, response: aiohttp.ClientResponse, request: TraceRequest) -> Outcome:
        times_s, usage = array("d"), {}
        async for line in response.content:
            if ends_stream(line):
                break
            event = read_event(line) or {}
            if event.get("choices") and len(times_s) < request.output_tokens:  # some add a closing event
                times_s.append(self._now_s())
            if isinstance(event.get("usage"), dict):
                usage = event["usage"]
        else:
            return self._failed(request, "the stream broke off")
        if not times_s or _count(usage, "completion_tokens", len(times_s)) < request.output_tokens:
            return self._failed(request, "the answer ended early (is ignore_eos honoured?)")
        prompt_tokens = _count(usage, "prompt_tokens", request.prompt_tokens)
        return Outcome(request.arrival_s, prompt_tokens, request.output_tokens, times_s)

    def _failed(self, request: TraceRequest, cause: str) -> Outcome:
        if len(self._causes) < _MAX_CAUSES:
            self._causes.add(cause)
        cause = cause if cause in self._causes else "other failures"
        return Outcome(request.arrival_s, request.prompt_tokens, 0, (), cause, self._now_s())

    def _now_s(self) -> float:
        return time.perf_counter() - self._start_s


def _count(usage: dict[str, Any], name: str, otherwise: int) -> int:
    return usage[name] if isinstance(usage.get(name), int) else otherwise


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:160])
