"""`/v1/chat/completions`: the fields of a request, in the forms that OpenAI's client allows."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton import limits
from baton.api.openai.common import OpenAIBody
from baton.api.params import Name, RequestBody, TopCount, Unsupported


class ImageUrl(Struct):
    url: str  # OpenAI's `detail` is only a hint, and is not read


class ContentPart(Struct):
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | str | None = None


class FunctionCall(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None


class MessageToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(RequestBody):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for it
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    audio: Unsupported = None


class Function(Struct):
    name: Annotated[Name, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(Struct, tag="function"):
    function: Function


class ToolSubset(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: ToolSubset


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[ChatTool], Meta(max_length=limits.MAX_TOOLS)]
ChatToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


class ChatFields(Struct, kw_only=True):
    """The fields that make a chat's prompt, for `/tokenize`. `ChatBody` repeats them, since a struct has one base."""

    messages: Messages | None = None
    tools: Tools | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Name | None = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Tools | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Name | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    prediction: Any = None  # only a hint, so no form of it is refused
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    functions: Unsupported = None
    function_call: Unsupported = None
    audio: Unsupported = None
    store: Unsupported = None
    moderation: Unsupported = None
    web_search_options: None = None
