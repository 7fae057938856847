"""A batch file's rows, read one at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from baton import limits
from baton.api.model_routes import MODEL_ROUTES
from baton.errors import RequestError, SetupError


class BatchRequest(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, msgspec.Raw]
    method: Literal["POST"] = "POST"


class _Named(msgspec.Struct):
    custom_id: Any = None


class BatchRow(NamedTuple):
    number: int  # among the rows, which blank lines are not
    line: int
    data: bytes

    def request(self) -> BatchRequest:
        try:
            if len(self.data) > limits.MAX_BODY_BYTES:
                raise ValueError(f"it is over the limit of {limits.MAX_BODY_BYTES} bytes")
            if b"\0" in self.data:
                raise UnicodeError
            request = msgspec.json.decode(self.data.decode(), type=BatchRequest)
            if request.url not in MODEL_ROUTES:
                raise ValueError(f"its url is {request.url!r:.80}, and not one of {', '.join(MODEL_ROUTES)}")
        except UnicodeError:
            raise RequestError(f"line {self.line} is not UTF-8 text") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"line {self.line} is not a request: {error}") from None
        return request

    def custom_id(self) -> Any:
        """Even of a row that is no request, if it can be read."""
        try:
            return msgspec.json.decode(self.data.decode(errors="replace"), type=_Named).custom_id
        except (msgspec.DecodeError, RecursionError):
            return None


class BatchInput:
    def __init__(self, path: Path) -> None:
        """Reads the file through, so that one which holds no batch is refused before the model loads."""
        self.path = path
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file; save the batch as one, since it is read twice")
        self.row_count, first, fault = 0, None, "it is empty"
        for row in self:
            self.row_count += 1
            try:
                first = first or row.request()
            except RequestError as error:
                fault = fault if row.number else error.message
        if first is None:
            raise SetupError(f"{path} has no request ({fault}); write custom_id, url and body as JSON on each line")
        self.first_request: BatchRequest = first

    def __iter__(self) -> Iterator[BatchRow]:
        number, line, most_chars = 0, 0, limits.MAX_BODY_BYTES + 1
        try:
            with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                while text := (rest := file.readline(most_chars)):
                    while rest and not rest.endswith("\n"):  # the end of a line that is too long is skipped
                        rest = file.readline(most_chars)
                    line += 1
                    if text := text.lstrip("\ufeff").strip():  # joined files repeat their byte-order mark
                        yield BatchRow(number, line, text.encode(errors="surrogateescape"))
                        number += 1
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}; give a batch file in JSONL") from None
