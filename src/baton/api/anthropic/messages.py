"""`/v1/messages` and `/v1/messages/count_tokens`: from a request to a conversation."""

import re
from collections.abc import Iterator
from typing import Any

from baton.api.anthropic.messages_body import ContentBlock, InputMessage, MessagesBody, PromptBody, Source
from baton.api.anthropic.messages_reply import MessagesReply
from baton.api.body import check_model
from baton.api.call import CallContext
from baton.api.chat.choices import chat_choices
from baton.api.chat.conversation import Conversation, ImagePart, Message, Part, Tool, ToolCall, ToolChoice
from baton.api.chat.prompt import chat_prompt
from baton.api.constraints import requested_grammar
from baton.api.reply import Json
from baton.errors import RequestError
from baton.http import web

# Claude Code begins its system prompt with this line. It changes with each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
_HOSTED_BLOCK_ENDINGS = ("_tool_use", "_tool_result", "redacted_thinking")


async def prepare(body: MessagesBody, call: CallContext) -> MessagesReply:
    wanted = (body.output_config and body.output_config.format) or body.output_format
    content = requested_grammar(body, "output_config.format", wanted.schema if wanted else None)
    conversation = _conversation(body)
    if wanted and conversation.continues_last:
        message = "output_config.format describes a whole answer, so messages cannot end with the assistant's"
        raise RequestError(message, field="output_config.format")
    [choice] = await chat_choices(conversation, body, call, content)
    return MessagesReply(body, call, choice)


async def count_tokens(body: PromptBody, call: CallContext) -> Json:
    check_model(body.model, call)
    prompt = await chat_prompt(_conversation(body), call, must_fit=False)
    return {"input_tokens": len(prompt.multimodal.tokens)}


def _conversation(body: PromptBody) -> Conversation:
    system = (_BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in _parts(body.system, "system"))
    messages = [Message("system", parts)] if (parts := list(filter(None, system))) else []
    for index, message in enumerate(body.messages):
        messages += _messages(message, f"messages[{index}].content")
    last = messages[-1]
    return Conversation(
        "messages",
        messages,
        list(_tools(body)),
        _tool_choice(body),
        continues_last=last.role == "assistant" and any(last.parts) and not last.calls,
        reasoning_effort=body.output_config.effort if body.output_config else None,
        reasons=body.thinking.type != "disabled" if body.thinking else None,
        variables=body.chat_template_kwargs or {},
    )


def _messages(given: InputMessage, field: str) -> list[Message]:
    """A user's message may hold tools' results, each of which is a message of its own."""
    if isinstance(given.content, str):
        return [Message(given.role, [given.content])]
    message, results = Message(given.role), []
    for index, block in enumerate(given.content):
        place = f"{field}[{index}]"
        if block.type == "tool_result" and given.role == "user":
            parts = ["Error: "] * bool(block.is_error) + _parts(_nested(block.content, place), f"{place}.content")
            results.append(Message("tool", parts, call_id=_required(block.tool_use_id, f"{place}.tool_use_id")))
        elif block.type == "tool_use" and given.role == "assistant":
            message.calls.append(ToolCall(block.id, _required(block.name, f"{place}.name"), block.input or {}))
        elif block.type == "thinking" and given.role == "assistant":
            message.reasoning += filter(None, [block.thinking])
        elif not block.type.endswith(_HOSTED_BLOCK_ENDINGS):
            message.parts += _block_parts(block, place)
    return [*results, message] if message.parts or not results else results


def _parts(content: str | list[ContentBlock] | None, field: str) -> list[Part]:
    if not isinstance(content, list):
        return [content or ""]
    return [part for index, block in enumerate(content) for part in _block_parts(block, f"{field}[{index}]")]


def _block_parts(block: ContentBlock, place: str) -> list[Part]:
    title: list[Part] = [f"{block.title}\n"] if block.title else []
    match block.type, block.source:
        case "text", _:
            return [_required(block.text, f"{place}.text")]
        case "tool_reference", _:
            return [_required(block.tool_name, f"{place}.tool_name")]
        case "image", Source(type="base64", media_type=media_type, data=str(data)):
            return [ImagePart(f"data:{media_type or 'application/octet-stream'};base64,{data}")]
        case "image", Source(type="url", url=str(url)):
            return [ImagePart(url)]
        case "document", Source(type="text", data=str(data)):
            return [*title, data]
        case "document", Source(type="content", content=content):
            return title + _parts(content, f"{place}.source.content")
        case "search_result", str(source):
            return [*title, f"{source}\n", *_parts(_nested(block.content, place), f"{place}.content")]
        case "image" | "document", _:
            message = f"{place}.source is not supported; give an image as base64 or a URL, and a document as text"
            raise RequestError(message, field=f"{place}.source")
    raise RequestError(f"{place}.type {block.type!r} is not supported there", field=f"{place}.type")


def _nested(content: Any, place: str) -> str | list[ContentBlock] | None:
    blocks: str | list[ContentBlock] | None = web.convert_field(
        content, str | list[ContentBlock] | None, f"{place}.content"
    )
    return blocks


def _tools(body: PromptBody) -> Iterator[Tool]:
    """A tool with a type of its own is one that Anthropic runs, or trains its models on. Those are passed over."""
    for index, tool in enumerate(body.tools or ()):
        if tool.type in (None, "custom"):
            name = _required(tool.name or None, f"tools[{index}].name")
            yield Tool(name, tool.description, tool.input_schema, bool(tool.strict))


def _tool_choice(body: PromptBody) -> ToolChoice:
    if (choice := body.tool_choice) is None:
        return ToolChoice()
    if choice.type != "tool":
        return ToolChoice(
            "required" if choice.type == "any" else choice.type, None, not choice.disable_parallel_tool_use
        )
    name = _required(choice.name, "tool_choice.name")
    if any(tool.name == name and tool.type not in (None, "custom") for tool in body.tools or ()):
        raise RequestError(f"tool_choice requires {name}, a hosted tool that Baton cannot run", field="tool_choice")
    return ToolChoice("required", [name], allows_parallel=False)


def _required(value: str | None, field: str) -> str:
    if value is None:
        raise RequestError(f"{field} is required", field=field)
    return value
