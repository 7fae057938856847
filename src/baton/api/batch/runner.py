"""Runs a batch's rows side by side on one worker, and writes their results in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from baton.api.batch.input_file import BatchInput, BatchRequest, BatchRow
from baton.api.batch.output_file import BatchOutput, BatchResult, result_id
from baton.api.model_routes import MODEL_ROUTES
from baton.api.routing_fields import RoutingFields
from baton.api.service import Service
from baton.errors import RequestError, SetupError
from baton.http import web
from baton.http.dialects import dialect_of
from baton.http.json_scan import JsonScan
from baton.http.seeds import default_seed

logger = logging.getLogger(__name__)

# Rows wait for an earlier one to be written. These bound how many, and so the memory, whatever the file's length.
_HELD_ROWS_PER_RUNNING, _MAX_HELD_BYTES = 8, 2**26
_BUSY_STATUSES, _BUSY_WAIT_S = (429, 503), 0.5


class BatchRunner:
    def __init__(self, service: Service, source: BatchInput, output: BatchOutput) -> None:
        self._service = service
        self._source = source
        self._output = output
        model = service.worker.model
        adapters = sorted((name, adapter.digest) for name, adapter in model.adapters.items())
        config, texts = model.config, (model.tokenizer.digest, model.template.digest)
        precisions = config.quantization, config.kv_cache_dtype
        self._model_id = repr((service.worker.launch_weights, precisions, texts, adapters, config.random_seed))
        self._max_held_rows = _HELD_ROWS_PER_RUNNING * model.sizes.max_running_requests
        self._running_slots = asyncio.Semaphore(2 * model.sizes.max_running_requests)
        self._held_bytes = 0
        # A file that was written for a hosted model names that one. With adapters, a wrong name may be a typo.
        name = _model_of(source.first_request)
        is_alias = name not in (None, model.config.model_name) and not model.adapters
        self._alias = name if is_alias and not model.config.served_model_name else None

    async def run(self, on_progress: Callable[[], None]) -> None:
        rows = iter(self._source)
        first = self._output.skip_finished(rows, self._model_id)
        if self._alias and first:
            logger.warning(
                "rows that ask for %.200r run on %s", self._alias, self._service.worker.model.config.model_name
            )
        on_progress()
        held: deque[tuple[BatchRow, asyncio.Task[tuple[bytes, object]]]] = deque()
        try:
            for row in chain([first] if first else [], rows, [None]):
                if row:
                    self._held_bytes += len(row.data)
                    held.append((row, asyncio.create_task(self._result(row))))
                while held and (not row or held[0][1].done() or self._is_full(len(held))):
                    line, error = await held[0][1]
                    self._held_bytes -= len(held.popleft()[0].data) + len(line)
                    self._output.write(line, error)
                    on_progress()
        finally:
            for _, task in held:
                task.cancel()
            await asyncio.gather(*(task for _, task in held), return_exceptions=True)

    def _is_full(self, held_rows: int) -> bool:
        return held_rows >= self._max_held_rows or self._held_bytes > _MAX_HELD_BYTES

    async def _result(self, row: BatchRow) -> tuple[bytes, object]:
        """The line to write, and its error if it has one."""
        own_id, request = result_id(row, self._model_id), None
        try:
            request = row.request()
            async with self._running_slots:
                status, body, error = 200, await self._answer(request, row.number, own_id), None
        except RequestError as refusal:
            status, body = refusal.status, dialect_of(request.url if request else "").error_body(refusal)
            error = {"code": "request_failed" if request else "invalid_row", "message": refusal.message}
        response = {"status_code": status, "request_id": own_id, "body": body} if request else None
        line = msgspec.json.encode(
            BatchResult(own_id, request.custom_id if request else row.custom_id(), response, error)
        )
        self._held_bytes += len(line)
        return line, error

    async def _answer(self, request: BatchRequest, number: int, own_id: str) -> Any:
        worker, (kind, prepare) = self._service.worker, MODEL_ROUTES[request.url]
        left_out = {"stream", "stream_options"} | ({"model"} if _model_of(request) == self._alias else set())
        data = msgspec.json.encode({name: value for name, value in request.body.items() if name not in left_out})
        JsonScan().feed(data)
        body = web.parse(data, kind)
        fields = RoutingFields(relay_seed=default_seed(worker.model.config.random_seed, number))
        while True:
            try:
                call = self._service.run_call(request.url, own_id, fields, lambda call: prepare(body, call))
                async with call as (reply, tokens):
                    async for _ in tokens:
                        pass
                    return reply.whole()
            except RequestError as error:
                if worker.stopped.done():  # the row is not at fault, so it gets no result
                    raise SetupError(f"{worker.stopped.result()}; run the same command to go on") from None
                if error.status not in _BUSY_STATUSES or not self._service.drain.active:
                    raise
            except Exception:  # the row gets an error, or every later run would stop at it too
                logger.exception("a row failed")
                raise RequestError("an internal error; the log has the details", status=500) from None
            await asyncio.sleep(_BUSY_WAIT_S)


def _model_of(request: BatchRequest) -> str | None:
    with suppress(KeyError, msgspec.DecodeError):
        return msgspec.json.decode(request.body["model"], type=str)
    return None
