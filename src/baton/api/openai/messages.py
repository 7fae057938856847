"""The messages and tools of a chat, in the forms that OpenAI's client allows."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.api.params import Body, Name, Unsupported
from baton.api.reply import Json
from baton.errors import RequestError

# Breaks up an image's placeholder in a user's text. The two sides are tokenized apart, and so it stays text.
TOKEN_BREAK = "\ue002\U0010fffd\ue003"


class ImageUrl(Struct):
    url: str  # `detail` is a hint that this family has no use for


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

    @property
    def image_sources(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_source for part in parts if part.type == "image_url"]

    def for_template(self, image_mark: str | None = None) -> Json:
        """`image_mark` stands for each image, if the model reads them."""
        calls = [call.function.for_template(call.id) for call in self.tool_calls or ()]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [self.function_call.for_template(None)] if self.function_call else calls,
        }
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
            "content": self._text(image_mark),
            **{key: value for key, value in optional.items() if value},
        }

    def _text(self, image_mark: str | None) -> str:
        content = self.content or self.refusal or ""
        parts = [ContentPart("text", content)] if isinstance(content, str) else content
        if image_mark is None:
            return "\n".join(part.text or part.refusal for part in parts)
        between_images: list[list[str]] = [[]]
        for part in parts:
            if part.type == "image_url":
                between_images.append([])
            else:
                between_images[-1].append(part.text or part.refusal)
        broken_mark = image_mark[0] + TOKEN_BREAK + image_mark[1:]
        return image_mark.join("".join(texts).replace(image_mark, broken_mark) for texts in between_images)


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
