"""The OpenAPI document of a table of routes. Request schemas come from the types that parse the bodies."""

import pkgutil
import re
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec

from baton import __version__
from baton.http import web
from baton.http.dialects import ANTHROPIC, dialect_of
from baton.http.routes import Route

Json = dict[str, Any]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class Error(TypedDict):
    error: ErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: str
    error: AnthropicErrorDetail


def _public_path(pattern: str) -> str:
    return re.sub(r":[^}]*}", "}", pattern)


def describe(routes: Sequence[Route]) -> Json:
    kinds = [Error, AnthropicError, *(kind for route in routes for kind in (route.body, route.reply))]
    kinds = [pkgutil.resolve_name(kind) if isinstance(kind, str) else kind for kind in kinds]
    (openai_error, anthropic_error, *schemas), components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    paths: Json = {}
    for route, body, reply in zip(routes, schemas[::2], schemas[1::2], strict=True):
        content = (
            {route.text_type if route.reply is str else "application/json": {"schema": reply}} if route.reply else {}
        )
        error = anthropic_error if dialect_of(route.paths) is ANTHROPIC else openai_error
        if route.streams:
            content["text/event-stream"] = {}
        operation: Json = {
            "summary": route.summary,
            "security": [] if route.access in ("public", "open") else [{"key": []}, {}],
            "parameters": [{"name": name, "in": "query", "schema": kind} for name, kind in route.query.items()],
            "responses": {
                "200": {"description": "Done", **({"content": content} if content else {})},
                "default": {"description": "Refused or failed", "content": {"application/json": {"schema": error}}},
            },
        }
        if route.body:
            operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
        if route.takes_bytes:
            operation["requestBody"]["content"][web.BYTES] = {"schema": {"type": "string", "format": "binary"}}
        for path in route.paths.split():
            for name in re.findall(r"{(\w+)", path):
                operation["parameters"].append(
                    {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                )
            paths.setdefault(_public_path(path), {}).update(dict.fromkeys(route.methods.lower().split(), operation))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
