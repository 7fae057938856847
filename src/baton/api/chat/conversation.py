"""The one form of a chat request."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from baton import limits
from baton.api.reply import Json
from baton.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]


class ImagePart(Struct):
    source: str  # a URL, or data


Part = str | ImagePart


class ToolCall(Struct):
    id: str | None
    name: str
    arguments: str | dict[str, Any]


class Message(Struct):
    role: Role
    parts: list[Part] = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []
    call_id: str | None = None  # of the call that a tool's result answers
    name: str | None = None


class Tool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    is_strict: bool = False

    @property
    def arguments_schema(self) -> Json:
        return {"type": "object", **(self.parameters or {"additionalProperties": False})}


class ToolChoice(Struct):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # of the tools that may be called; None is all
    allows_parallel: bool = True


@dataclasses.dataclass
class Conversation:
    field: str  # the name of the messages in this API, for errors
    messages: list[Message]
    tools: list[Tool]
    tool_choice: ToolChoice
    continues_last: bool = False  # the answer goes on from the assistant's last message
    reasoning_effort: str | None = None  # these two are hints, which reach only a template that takes them
    reasons: bool | None = None
    variables: Json = dataclasses.field(default_factory=dict)  # for the template

    def __post_init__(self) -> None:
        for count, limit, what in (
            (len(self.messages), limits.MAX_MESSAGES, "messages"),
            (sum(len(message.calls) for message in self.messages), limits.MAX_TOOL_CALLS, "tool calls"),
        ):
            if count > limit:
                raise RequestError(f"{self.field} is over the limit of {limit} {what}", field=self.field)
        if not self.messages:
            raise RequestError(f"{self.field} has no message", field=self.field)
        names = {tool.name for tool in self.tools}
        if len(self.tools) > limits.MAX_TOOLS:
            raise RequestError(f"tools is over the limit of {limits.MAX_TOOLS} tools", field="tools")
        if len(names) < len(self.tools):
            raise RequestError("tools has two functions of one name", field="tools")
        if unknown := [name for name in self.tool_choice.names or () if name not in names]:
            raise RequestError(f"tool_choice names {unknown[0][:200]!r}, which is not in tools", field="tool_choice")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            message = "tool_choice requires a call, but there are no tools that this server can offer the model"
            raise RequestError(message, field="tool_choice")

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        allowed = set(choice.names or ())
        return [tool for tool in self.tools if choice.mode != "none" and (choice.names is None or tool.name in allowed)]

    @property
    def shown_tools(self) -> list[Tool]:
        """A narrower choice leaves the prompt as it is, so the prefix cache still hits."""
        return self.tools if self.callable_tools else []
