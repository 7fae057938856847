"""The messages and tools of a chat, in the forms that OpenAI's client allows."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.api.params import Body, Name, Unsupported
from baton.api.reply import Json


class ContentPart(Struct):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class FunctionCall(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None

    def for_template(self, call_id: str | None) -> Json:
        arguments: Any = self.arguments or {}
        if isinstance(arguments, str):  # templates expect the object
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments)
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


class MessageToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    audio: Unsupported = None

    def for_template(self) -> Json:
        content = self.content or self.refusal or ""
        calls = [call.function.for_template(call.id) for call in self.tool_calls or ()]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [self.function_call.for_template(None)] if self.function_call else calls,
        }
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": content
            if isinstance(content, str)
            else "\n".join(part.text or part.refusal for part in content),
            **{key: value for key, value in optional.items() if value},
        }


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
