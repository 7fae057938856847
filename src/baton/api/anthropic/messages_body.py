"""`/v1/messages` and `/v1/messages/count_tokens`: the fields of a request.

Anthropic has many types of block and tool for its own servers. So one struct covers all blocks, and one all tools,
with the fields that Baton reads.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton import limits
from baton.api.body import GenerationBody
from baton.api.call import TokenLimit
from baton.api.params import Name, Schema, StopString, TokenCount


class Source(Struct):
    type: Name
    media_type: Name | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Struct):
    type: Name
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    title: str | None = None
    id: str | None = None
    name: Name | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: Name | None = None
    content: Any = None  # its type depends on the block's
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class MessagesTool(Struct):
    type: Name | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    # `budget_tokens` is only a target, and is not read.
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Name | None = None
    format: OutputFormat | None = None


class PromptBody(GenerationBody, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: str | list[ContentBlock] | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None


class MessagesBody(PromptBody, kw_only=True):
    max_tokens: TokenCount
    stop_sequences: Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    n: Literal[1] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_sequences:
            self.stop = [*self.stop_strings, *self.stop_sequences]

    def token_limit(self, default: int | None) -> TokenLimit:
        """An agent asks for the same number whatever its prompt, so it is only a ceiling."""
        return TokenLimit("max_tokens", None, self.max_tokens)
