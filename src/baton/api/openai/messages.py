"""The messages and tools of a chat, in the forms that OpenAI's client allows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.api.params import Name, RequestBody, Unsupported
from baton.api.reply import Json
from baton.errors import RequestError
from baton.http.json_scan import JsonScan
from baton.text.sandbox import RenderBudget

Trust = Callable[[Any], Any]  # lets the strings in a JSON value make control tokens

_SCAN_BYTES = 2**16


class ImageUrl(Struct):
    url: str  # OpenAI's `detail` is only a hint, and is not read


class ContentPart(Struct):
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | str | None = None

    @property
    def image_source(self) -> str:
        if not (source := self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url):
            raise RequestError("messages has an image_url part with no image_url.url", field="messages")
        return source


class FunctionCall(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None

    def for_template(self, call_id: str | None, budget: RenderBudget, trust: Trust) -> Json:
        arguments: Any = self.arguments or {}
        budget.read([call_id, self.name, arguments])
        if isinstance(arguments, str):  # templates expect the object
            with suppress(msgspec.DecodeError):
                arguments = _decode_arguments(arguments.encode(), budget)
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": trust(self.name), "arguments": trust(arguments)},
        }


def _decode_arguments(text: bytes, budget: RenderBudget) -> Any:
    """Applies the JSON limits, which could not look inside this string when the body was read."""
    scan = JsonScan("a tool call")
    for start in range(0, len(text), _SCAN_BYTES):
        scan.feed(text[start : start + _SCAN_BYTES])
        budget.step()
    arguments = msgspec.json.decode(text)
    budget.read(arguments, counts_chars=False)
    return arguments


class MessageToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(RequestBody):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    audio: Unsupported = None

    @property
    def image_sources(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_source for part in parts if part.type == "image_url"]

    def for_template(self, budget: RenderBudget, trust: Trust, image_tag: str | None) -> Json:
        """`image_tag` stands for each image, if the model reads them."""
        own: Trust = trust if self.role == "assistant" else lambda value: value
        content = self._text(budget, image_tag)
        for text in filter(None, (self.name, self.reasoning_content, self.tool_call_id)):
            budget.read(text)
        calls = [MessageToolCall(self.function_call)] if self.function_call else self.tool_calls or []
        reasoning = own(self.reasoning_content)
        optional = {
            "name": self.name,
            "reasoning_content": reasoning,
            "thinking": reasoning,  # transformers gives it under both names
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.function.for_template(call.id, budget, own) for call in calls],
        }
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": own(content),
            **{key: value for key, value in optional.items() if value},
        }

    def _text(self, budget: RenderBudget, image_tag: str | None) -> str:
        content = self.content or self.refusal or ""
        texts = []
        for part in [ContentPart("text", content)] if isinstance(content, str) else content:
            texts.append(image_tag if image_tag and part.type == "image_url" else part.text or part.refusal)
            budget.read(texts[-1])
        return ("" if image_tag else "\n").join(texts)


class Function(Struct):
    name: Annotated[Name, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"

    def for_template(self) -> Json:
        described = {"name": self.function.name, "description": self.function.description or ""}
        return {"type": "function", "function": {**described, "parameters": self.function.parameters or {}}}

    @property
    def arguments_schema(self) -> Json:
        return {"type": "object", **(self.function.parameters or {"additionalProperties": False})}


class NamedTool(Struct, tag="function"):
    function: Function


class ToolSubset(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: ToolSubset


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools
