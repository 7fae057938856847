"""Compiling the grammar of a request, away from the event loop and within limits."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from baton import limits, web
from baton.api.params import GenerationParams
from baton.errors import RequestError
from baton.text import grammar
from baton.text.grammar import GrammarCompiler, Lark, Matcher

# Threads of their own, so that slow grammars hold up no tokenizing.
_COMPILERS = ThreadPoolExecutor(2, "baton-grammar")
# llguidance recurses along a chain of rules, and the longest that the size limit allows must not overflow this.
_STACK_BYTES = 512 * 2**20


class Form(NamedTuple):
    """A form that an answer must have."""

    field: str
    expression: Callable[[Lark], str]
    is_json: bool = False


def requested_form(params: GenerationParams, response_schema: dict[str, Any] | None = None) -> Form | None:
    sources = {"response_format": response_schema, "json_schema": params.json_schema}
    sources |= {"regex": params.regex or None, "ebnf": params.ebnf or None}
    given = {field: source for field, source in sources.items() if source is not None}
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} cannot be combined; give one", field=next(iter(given)))
    if not given:
        return None
    [(field, source)] = given.items()
    check_size(source, field)
    if isinstance(source, dict) or field == "json_schema":
        schema = source if isinstance(source, dict) else _parse_schema(source)
        return Form(field, lambda lark: lark.rule(grammar.json_expression(schema)), is_json=True)
    text, convert = source, grammar.regex_expression if field == "regex" else grammar.ebnf_expression
    return Form(field, lambda lark: lark.rule(convert(text)))


def check_size(source: object, field: str) -> None:
    if len(source if isinstance(source, str) else msgspec.json.encode(source)) > limits.MAX_GRAMMAR_CHARS:
        raise RequestError(f"{field} is over the limit of {limits.MAX_GRAMMAR_CHARS} characters", field=field)


async def compile_form(form: Form | None, compiler: GrammarCompiler) -> Matcher | None:
    if form is None:
        return None
    loop, started = asyncio.get_running_loop(), asyncio.Event()

    def run() -> Matcher:
        loop.call_soon_threadsafe(started.set)
        lark = Lark(compiler)
        return lark.compile(form.expression(lark), form.field)

    usual_stack_bytes = threading.stack_size(_STACK_BYTES)  # for a thread that this starts
    try:
        compiling = loop.run_in_executor(_COMPILERS, run)
    finally:
        threading.stack_size(usual_stack_bytes)
    try:
        return await asyncio.wait_for(compiling, limits.MAX_GRAMMAR_SECONDS)
    except TimeoutError:
        if not started.is_set():
            raise RequestError("too many grammars are waiting to be compiled", status=503) from None
        message = f"{form.field} takes more than the limit of {limits.MAX_GRAMMAR_SECONDS} s to compile"
        raise RequestError(message, field=form.field) from None


def _parse_schema(text: str) -> dict[str, Any]:
    try:
        return web.parse(text.encode(), dict[str, Any])
    except RequestError as error:
        raise RequestError(error.message.replace("the body", "json_schema"), field="json_schema") from None
