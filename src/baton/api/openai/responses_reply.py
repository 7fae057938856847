"""`/v1/responses`: the response, and the events of its stream."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

import msgspec

from baton.api.call import CallContext
from baton.api.chat.answer import Answer, Block, BlockChange
from baton.api.openai.responses_body import ResponsesBody, ResponsesTool
from baton.api.reply import Json, Reply
from baton.engine.choice import Choice

CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool

_BEFORE_INPUT_CHARS = len(f'{{"{CUSTOM_INPUT}": "')
_STRING_CONTENT = re.compile(r'(?:[^"\\]+|\\.)*+')


class OfferedTool(NamedTuple):
    name: str  # as the model knows it
    tool: ResponsesTool
    namespace: str | None


class _ItemKind(NamedTuple):
    type: str
    id_prefix: str
    event: str  # the stem of its delta and done events
    key: str  # that holds its text
    part_type: str | None = None


_MESSAGE = _ItemKind("message", "msg", "output_text", "text", "output_text")
_REASONING = _ItemKind("reasoning", "rs", "reasoning_text", "text", "reasoning_text")
_FUNCTION_CALL = _ItemKind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemKind("custom_tool_call", "ctc", "custom_tool_call_input", "input")
_MCP_CALL = _ItemKind("mcp_call", "mcp", "mcp_call_arguments", "arguments")
_CALLS_BY_TOOL_TYPE = {"function": _FUNCTION_CALL, "custom": _CUSTOM_CALL, "mcp": _MCP_CALL}


class _CustomInput:
    """Takes the raw text out of `{"input": "..."}`, a piece at a time. The parser never cuts an escape."""

    def __init__(self) -> None:
        self._skipped_chars = 0
        self._has_ended = False

    def push(self, piece: str) -> str:
        start = min(_BEFORE_INPUT_CHARS - self._skipped_chars, len(piece))
        self._skipped_chars += start
        if self._has_ended or not (content := _STRING_CONTENT.match(piece, start)):
            return ""
        self._has_ended = content.end() < len(piece)
        return str(json.loads(f'"{content[0]}"'))


class ResponsesReply(Reply):
    def __init__(
        self, body: ResponsesBody, call: CallContext, choice: Choice, tools: Mapping[str, OfferedTool]
    ) -> None:
        super().__init__([choice], stream=bool(body.stream))
        self._answer = Answer(choice, call)
        self._tools = tools
        self._first_index = len(body.relay_output or ())
        self._sequence_numbers = count()
        self._custom_input = _CustomInput()
        self._is_stored = body.store is not False
        self._head = {
            "id": f"resp_{self._answer.digits}",
            "object": "response",
            "created_at": int(call.routing_fields.entry_time().timestamp()),
            "model": body.model or call.model.config.model_name,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "reasoning": body.reasoning,
            "store": self._is_stored,
            "temperature": choice.request.sampling.temperature,
            "text": body.text or {"format": {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": [tool for tool in body.tools or () if tool.type in ("function", "custom", "namespace")],
            "top_p": choice.request.sampling.top_p,
            "truncation": "disabled",
        }

    async def advance(self, choice: Choice, text: str) -> None:
        self._answer.advance()

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        events: list[tuple[str, Json]] = []
        if choice.outputs == 1:
            response = self._head | {"status": "in_progress", "output": [], "usage": None}
            events += [("created", {"response": response}), ("in_progress", {"response": response})]
        events += [event for change in self._answer.changes for event in self._events(change)]
        return [self._numbered(*event) for event in events]

    def closing_events(self) -> list[Json]:
        response = self.lazy_whole()
        return [self._numbered(response["status"], {"response": response})]

    def lazy_whole(self) -> Json:
        answer, choice = self._answer, self._answer.choice
        input_tokens, is_cut = len(choice.request.prompt), answer.finish == "length"
        response = self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._text(block)) for block in answer.blocks],
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": choice.prompt.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(choice.tokens),
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": input_tokens + len(choice.tokens),
            },
        }
        self.stored = msgspec.json.encode(response) if self._is_stored else None
        return response

    def _numbered(self, name: str, fields: Json) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _events(self, change: BlockChange) -> Iterator[tuple[str, Json]]:
        block, kind, index = change.block, self._kind(change.block), self._first_index + change.block.index
        place = {"item_id": self._item_id(block), "output_index": index}
        place |= {"content_index": 0} if kind.part_type else {}
        logprobs: Json = {"logprobs": []} if kind is _MESSAGE else {}
        if change.kind == "start":
            self._custom_input = _CustomInput()
            yield "output_item.added", {"output_index": index, "item": self._item(block, None)}
            if kind.part_type:
                yield "content_part.added", place | {"part": _part(kind, "")}
        elif change.kind == "delta":
            if delta := self._custom_input.push(change.text) if kind is _CUSTOM_CALL else change.text:
                yield f"{kind.event}.delta", place | logprobs | {"delta": delta}
        else:
            text = self._text(block)
            yield f"{kind.event}.done", place | logprobs | {kind.key: text}
            if kind.part_type:
                yield "content_part.done", place | {"part": _part(kind, text)}
            yield "output_item.done", {"output_index": index, "item": self._item(block, text)}

    def _kind(self, block: Block) -> _ItemKind:
        if block.kind == "call":
            return _CALLS_BY_TOOL_TYPE[self._tools[block.name].tool.type]
        return _MESSAGE if block.kind == "text" else _REASONING

    def _text(self, block: Block) -> str:
        return _CustomInput().push(block.text) if self._kind(block) is _CUSTOM_CALL else block.text

    def _item_id(self, block: Block) -> str:
        """The store finds an item by this form of id."""
        return f"{self._kind(block).id_prefix}_{self._answer.digits}_{self._first_index + block.index}"

    def _item(self, block: Block, text: str | None) -> Json:
        """`text` is None for an item that has only just begun."""
        kind = self._kind(block)
        status = "in_progress" if text is None else "completed" if block.is_complete else "incomplete"
        item: Json = {"type": kind.type, "id": self._item_id(block), "status": status}
        if kind.part_type:
            own: Json = {"role": "assistant"} if kind is _MESSAGE else {"summary": []}
            return item | own | {"content": [] if text is None else [_part(kind, text)]}
        offered = self._tools[block.name]
        if kind is _MCP_CALL:  # the router has yet to run it
            item |= {"status": "calling" if status == "completed" else status, "output": None, "error": None}
            return item | {"server_label": offered.namespace, "name": offered.tool.name, kind.key: text or ""}
        item |= {"namespace": offered.namespace} if offered.namespace else {}
        return item | {"call_id": f"call_{block.call_id}", "name": offered.tool.name, kind.key: text or ""}


def _part(kind: _ItemKind, text: str) -> Json:
    return {"type": kind.part_type, "text": text} | ({"annotations": [], "logprobs": []} if kind is _MESSAGE else {})
