"""Converts an `Engine` method's arguments to the request body of its HTTP route."""

import base64
import io
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from baton import limits
from baton.api import embeddings, scoring
from baton.api.call import CallContext
from baton.api.openai import chat
from baton.api.openai.chat_body import ChatBody
from baton.api.reply import Json, Reply
from baton.api.service import Prepare
from baton.api.sglang import generate
from baton.errors import RequestError
from baton.http import web

Body = TypeVar("Body", bound=msgspec.Struct)

_INPUTS = ("text", "input_ids", "input_embeds")


def read_generation(fields: Json) -> Prepare:
    sampling_params = fields["sampling_params"]
    for params in sampling_params if isinstance(sampling_params, list) else [sampling_params]:
        _check_names(params if isinstance(params, dict) else {}, generate.SamplingParams)
    fields = fields | {"image_data": as_data_url(fields.get("image_data"))}
    return _preparer(fields, generate.GenerateBody, generate.prepare)


def split_batch(fields: Json) -> list[Json]:
    """A batch of one for each prompt."""
    fields = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
    _, prompts, is_batch = generate.choose_input({name: fields.get(name) for name in _INPUTS})
    if not is_batch or fields.get("stream"):
        raise RequestError("return_exceptions is for a batch that is not streamed", field="return_exceptions")
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    if all(isinstance(each, int) for each in lists.get("token_ids_logprob", [None])):  # one list for all prompts
        del lists["token_ids_logprob"]
    lists = {name: generate.per_prompt(values, len(prompts), name) for name, values in lists.items()}
    return [fields | {name: [values[row]] for name, values in lists.items()} for row in range(len(prompts))]


def sample_count(row: Json) -> int:
    """The entries that a batch of one has in the list of answers, even if its fields are not valid."""
    params = row.get("sampling_params")
    params = params[0] if isinstance(params, list) else params
    count = params.get("n") if isinstance(params, dict) else None
    return count if isinstance(count, int) and 0 < count <= limits.MAX_CHOICES else 1


def read_chat(messages: object, stream: bool, fields: Json) -> Prepare:
    return _preparer({"messages": messages, "stream": stream, **fields}, ChatBody, chat.prepare)


def read_encoding(fields: Json) -> Prepare:
    return _preparer(fields, embeddings.EncodeBody, embeddings.prepare_native)


def read_reranking(fields: Json) -> Prepare:
    return _preparer(fields, scoring.RerankBody, scoring.prepare_rerank)


def read_scoring(fields: Json) -> Prepare:
    return _preparer(fields, scoring.ScoreBody, scoring.prepare_score)


def read_classification(fields: Json) -> Prepare:
    return _preparer(fields, scoring.ClassifyBody, scoring.prepare_classify)


def read_body(fields: Json, kind: type[Body]) -> Body:
    _check_names(fields, kind)
    try:
        return web.parse(msgspec.json.encode(fields, enc_hook=_to_json), kind)
    except (UnicodeEncodeError, TypeError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None


def as_data_url(value: Any) -> Any:
    """Bytes, a PIL image or a path as `image_data` takes it, in lists too. Anything else is returned as it is."""
    if isinstance(value, list | tuple):
        return [as_data_url(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "getbands"):  # recognises a PIL image without importing Pillow
        from PIL import ImageOps

        image, file = ImageOps.exif_transpose(value), io.BytesIO()
        if image.mode in ("I", "F", "CMYK", "LAB"):  # RGB would lose their range or their profile
            image.save(file, "TIFF", compression="tiff_adobe_deflate")
        else:
            is_grey = image.mode in ("L", "LA", "I;16", "I;16B")
            image = image if is_grey else image.convert("RGBA" if image.has_transparency_data else "RGB")
            image.save(file, "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes | bytearray | memoryview):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    return value


def _preparer(fields: Json, kind: type[Body], prepare: Callable[[Body, CallContext], Awaitable[Reply]]) -> Prepare:
    body = read_body(fields, kind)
    return lambda call: prepare(body, call)


def _check_names(fields: Json, kind: type[msgspec.Struct]) -> None:
    """HTTP ignores unknown fields, but an unknown keyword in a program is probably a typo."""
    if unknown := [name for name in fields if name not in kind.__struct_fields__]:
        raise RequestError(f"{unknown[0]} is not an option", field=unknown[0])


def _to_json(value: Any) -> Any:
    """Paths, NumPy arrays and tensors."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise RequestError(f"a {type(value).__name__} cannot be part of a request")
    return value.tolist()
