"""Converts an `Engine` method's arguments to the request body of its HTTP route."""

import base64
import io
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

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


def read_generation(prompt: object, sampling_params: object, stream: bool, fields: Json) -> Prepare:
    for params in sampling_params if isinstance(sampling_params, list) else [sampling_params]:
        _check_names(params if isinstance(params, dict) else {}, generate.SamplingParams)
    fields = {"text": prompt, "sampling_params": sampling_params, "stream": stream, **fields}
    fields["image_data"] = as_data_url(fields.get("image_data"))
    return _preparer(fields, generate.GenerateBody, generate.prepare)


def read_chat(messages: object, stream: bool, fields: Json) -> Prepare:
    return _preparer({"messages": messages, "stream": stream, **fields}, ChatBody, chat.prepare)


def read_encoding(prompt: object, fields: Json) -> Prepare:
    return _preparer({"text": prompt, **fields}, embeddings.EncodeBody, embeddings.prepare_native)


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
