"""`/v1/chat/completions`: the fields of a request."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from baton import limits
from baton.api.openai.common import OpenAIBody
from baton.api.openai.messages import Message, Tool, ToolChoice
from baton.api.params import Name, TopCount, Unsupported


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Name | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    functions: Unsupported = None
    function_call: Unsupported = None
    audio: Unsupported = None
    store: Unsupported = None
    moderation: Unsupported = None
    web_search_options: None = None
