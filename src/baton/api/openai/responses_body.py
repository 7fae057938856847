"""`/v1/responses`: the fields of a request.

A message may leave out its `type`, and OpenAI has dozens of types for its hosted tools. So one struct covers all items,
and one all tools, with the fields that Baton reads.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton import limits
from baton.api.body import GenerationBody
from baton.api.call import TokenLimit
from baton.api.params import Name, Schema, TokenCount, Unsupported


class ItemPart(Struct):
    type: Name
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Name | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: Name
    name: Name | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponsesTool] | None" = None  # of a namespace


class Item(Struct):
    type: Name | None = None
    role: Name | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[dict[str, Any]] | dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    server_label: Name | None = None
    error: Any = None


class ToolReference(Struct, omit_defaults=True):
    type: Name
    name: Name | None = None
    namespace: Name | None = None
    server_label: Name | None = None
    mode: Literal["auto", "required"] | None = None  # these two are for `allowed_tools`
    tools: "Annotated[list[ToolReference], Meta(max_length=limits.MAX_TOOLS)] | None" = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextConfig(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Name | None = None  # a hint


class ReasoningConfig(Struct):
    effort: Name | None = None


Items = Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)]


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | Items | None = None
    instructions: str | None = None
    previous_response_id: Name | None = None
    relay_history: Items | None = None  # of that response and those before it, from the server that stores them
    relay_output: Items | None = None  # this response's items so far; None unless the router runs MCP tools
    relay_offers_mcp: bool = False  # the model may still call the tools that those items list
    store: bool | None = None
    max_output_tokens: TokenCount | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolReference | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[Name] | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    n: Literal[1] | None = None
    background: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    prompt: Unsupported = None
    top_logprobs: Unsupported = None

    def token_limit(self, default: int | None) -> TokenLimit:
        """An agent asks for the same number whatever its prompt, so it is only a ceiling."""
        return TokenLimit(
            "max_output_tokens", None, default if self.max_output_tokens is None else self.max_output_tokens
        )
