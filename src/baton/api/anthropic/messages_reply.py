"""`/v1/messages`: the message, and the events of its stream."""

from collections.abc import Iterator

import msgspec

from baton.api.anthropic.messages_body import MessagesBody
from baton.api.call import CallContext
from baton.api.chat.answer import Answer, Block, BlockChange
from baton.api.reply import Json, Reply
from baton.engine.choice import Choice

# The type of each kind of block's deltas, and their key.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none, and Baton checks none


class MessagesReply(Reply):
    def __init__(self, body: MessagesBody, call: CallContext, choice: Choice) -> None:
        super().__init__([choice], stream=bool(body.stream))
        self._answer = Answer(choice, call)
        self._max_tokens = body.max_tokens
        self._stop_sequences = body.stop_strings
        self._head = {
            "id": f"msg_{self._answer.digits}",
            "type": "message",
            "role": "assistant",
            "model": body.model or call.model.config.model_name,
        }

    async def advance(self, choice: Choice, text: str) -> None:
        self._answer.advance()

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        events = [event for change in self._answer.changes for event in _events(change)]
        if choice.outputs > 1:
            return events
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": message}, *events]

    def closing_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def lazy_whole(self) -> Json:
        blocks = [block for block in self._answer.blocks if block.kind != "call" or block.is_complete]
        content = [_content_block(block, block.text) for block in blocks]
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        finish, choice = self._answer.finish, self._answer.choice
        if finish == "length":
            has_no_room = choice.finish == "length" and len(choice.tokens) < self._max_tokens
            return {
                "stop_reason": "model_context_window_exceeded" if has_no_room else "max_tokens",
                "stop_sequence": None,
            }
        if finish == "stop" and choice.matched in self._stop_sequences:  # a template's stop string only ends the turn
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched}
        return {"stop_reason": "tool_use" if finish == "tool_calls" else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        choice = self._answer.choice
        return {
            "input_tokens": len(choice.request.prompt) - choice.prompt.cached_tokens,
            "cache_read_input_tokens": choice.prompt.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(choice.tokens),
        }


def _events(change: BlockChange) -> Iterator[Json]:
    block = change.block
    if change.kind == "start":
        yield {"type": "content_block_start", "index": block.index, "content_block": _content_block(block, "")}
    elif change.kind == "delta":
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: change.text})
    else:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content_block(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.call_id}",
            "name": block.name,
            "input": msgspec.Raw(text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    return {"type": "text", "text": text}
