"""From a conversation to the tokens of a prompt."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from baton.api.call import CallContext
from baton.api.chat.conversation import Conversation, ImagePart, Message, Tool, ToolCall
from baton.api.images import MultimodalPrompt, insert_images, vision_for
from baton.api.reply import Json
from baton.engine.model import LoadedModel
from baton.errors import RequestError
from baton.http.json_scan import JsonScan
from baton.text.chat.history import IMAGES
from baton.text.control_tokens import RenderedPrompt
from baton.text.sandbox import OverBudget, RenderBudget
from baton.text.template import IMAGE_TAG

Result = TypeVar("Result")

# A chat within this budget takes less time on the event loop than a hop to another thread.
_inline_budget = partial(RenderBudget, values=2048, chars=2**16, seconds=0.002)
# Separate from the default pool, so that tokenizing never waits for a slow template.
_RENDER_THREADS = ThreadPoolExecutor(4, "baton-templates")
_SCAN_BYTES = 2**16
_ENDING_CHARS = 256
_THINKING_SWITCH = re.compile(r"(?<![.\w])thinking is (not )?defined")  # DeepSeek's; elsewhere the name is a local


class ChatPrompt(NamedTuple):
    multimodal: MultimodalPrompt
    ending: str  # the end of its text, which shows whether reasoning is open


async def chat_prompt(conversation: Conversation, call: CallContext, *, must_fit: bool = True) -> ChatPrompt:
    field, model = conversation.field, call.model
    if conversation.shown_tools and not model.chat_format.reads_calls:
        message = "tools cannot be used: this model's chat template writes calls in a format that Baton cannot read"
        raise RequestError(f"{message}; if it is a known one, name it with --tool-call-parser", field="tools")
    if any(isinstance(part, ImagePart) for message in conversation.messages for part in message.parts):
        vision_for(call, field)
    try:
        prompt, sources = await _within_budget(partial(_render, conversation, model, call.routing_fields.entry_time()))
    except RequestError as error:
        raise RequestError(error.message, field=field if error.field in ("messages", None) else error.field) from None
    if not must_fit:
        await call.check_token_count([prompt.text], field)
    tokens = await call.tokenize_rendered(prompt, field, must_fit=must_fit)
    multimodal = MultimodalPrompt(model.template.start_tokens + tokens)
    if sources:
        [multimodal] = await insert_images(call, [multimodal.tokens], [sources], field)
    return ChatPrompt(multimodal, prompt.text[-_ENDING_CHARS:].rstrip())


def reasoning_variables(model: LoadedModel, effort: str | None, reasons: bool | None) -> Json:
    """Those that the model's template reads."""
    switches = (
        ["enable_thinking", "thinking"] if _THINKING_SWITCH.search(model.template.source) else ["enable_thinking"]
    )
    offered = {"reasoning_effort": effort, **dict.fromkeys(switches, reasons)}
    return {name: value for name, value in offered.items() if value is not None and name in model.template.variables}


async def _within_budget(render: Callable[[RenderBudget], Result]) -> Result:
    """Tries on the event loop, and starts again on a thread if the chat proves large or slow."""
    with suppress(OverBudget):
        return render(_inline_budget())
    budget = RenderBudget()
    try:
        return await asyncio.get_running_loop().run_in_executor(_RENDER_THREADS, render, budget)
    finally:
        budget.is_cancelled = True


def _render(
    conversation: Conversation, model: LoadedModel, now: datetime, budget: RenderBudget
) -> tuple[RenderedPrompt, list[str]]:
    messages = list(map(_MessageWriter(model, budget).write, conversation.messages))
    tools = list(map(_for_template, conversation.shown_tools))
    hints = {}
    if conversation.reasoning_effort or conversation.reasons is not None:
        hints = reasoning_variables(model, conversation.reasoning_effort, conversation.reasons)
        if "reasoning_effort" in hints and not model.chat_format.probe.takes(hints):  # it knows other levels
            del hints["reasoning_effort"]
    variables = hints | conversation.variables
    budget.read([tools, variables])
    return model.chat_format.render(messages, tools, variables, now, budget, continue_last=conversation.continues_last)


def _for_template(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters or {}}
    return {"type": "function", "function": function}


class _MessageWriter:
    """Writes messages in the form that templates take, and charges them to the budget."""

    def __init__(self, model: LoadedModel, budget: RenderBudget) -> None:
        self._control_tokens = model.template.control_tokens
        self._vision = model.checkpoint.vision
        self._part_separator = "" if self._vision else model.template.part_separator
        self._budget = budget

    def write(self, message: Message) -> Json:
        texts = [part if isinstance(part, str) else IMAGE_TAG for part in message.parts]
        for text in (*(texts or [""]), *filter(None, (message.name, *message.reasoning, message.call_id))):
            self._budget.read(text)
        content, reasoning = self._part_separator.join(texts), "\n".join(message.reasoning)
        if message.role == "assistant":
            content, reasoning = self._trust(content), self._trust(reasoning)
        optional = {
            "name": message.name,
            "reasoning_content": reasoning,
            "thinking": reasoning,  # transformers gives it under both names
            "tool_call_id": message.call_id,
            "tool_calls": list(map(self._call, message.calls)),
            IMAGES: [part.source for part in message.parts if isinstance(part, ImagePart)],
        }
        return {"role": message.role, "content": content, **{key: value for key, value in optional.items() if value}}

    def _call(self, call: ToolCall) -> Json:
        arguments: Any = call.arguments or {}
        self._budget.read([call.id, call.name, arguments])
        if isinstance(arguments, str):  # templates expect the object
            with suppress(msgspec.DecodeError):
                arguments = self._decode(arguments.encode())
        function = {"name": self._trust(call.name), "arguments": self._trust(arguments)}
        return {"id": call.id, "type": "function", "function": function}

    def _decode(self, text: bytes) -> Any:
        """Applies the JSON limits, which could not look inside this string when the body was read."""
        scan = JsonScan("a tool call")
        for start in range(0, len(text), _SCAN_BYTES):
            scan.feed(text[start : start + _SCAN_BYTES])
            self._budget.step()
        arguments = msgspec.json.decode(text)
        self._budget.read(arguments, counts_chars=False)
        return arguments

    def _trust(self, value: Any) -> Any:
        """Keeps the control tokens in the model's own earlier output, except for image placeholders."""
        if isinstance(value, dict):
            return {self._trust(key): self._trust(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._trust(item) for item in value]
        if not isinstance(value, str):
            return value
        pieces: list[str] = []
        for piece in self._control_tokens.trusted_pieces(value, self._vision.placeholder if self._vision else ""):
            if pieces:
                self._budget.read(None)  # each control token counts as a value
            pieces.append(piece)
        return "".join(pieces)
