"""`/v1/responses`: from a request to a conversation."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from baton import limits
from baton.api.call import CallContext
from baton.api.chat.choices import chat_choices
from baton.api.chat.conversation import Conversation, ImagePart, Message, Part, Tool, ToolCall, ToolChoice
from baton.api.constraints import ANY_OBJECT, requested_grammar
from baton.api.openai.chat import ROLES
from baton.api.openai.responses_body import Item, ItemPart, ResponsesBody, ResponsesTool, ToolReference
from baton.api.openai.responses_reply import CUSTOM_INPUT, OfferedTool, ResponsesReply
from baton.api.params import Schema
from baton.errors import RequestError
from baton.http import web

_OWN_TOOL_TYPES = ("function", "custom")  # OpenAI runs the others, or trains its models on them
_HOSTED_ITEM_ENDINGS = ("_call", "_output", "_tools", "mcp_approval_request", "mcp_approval_response")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The raw text for the tool."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


async def prepare(body: ResponsesBody, call: CallContext) -> ResponsesReply:
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError("include asks for logprobs, which only chat completions give", field="include")
    if body.previous_response_id and not body.relay_history:
        raise RequestError("previous_response_id names no stored response", field="previous_response_id")
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    items = [("previous_response_id", item) for item in body.relay_history or ()]
    items += [(f"input[{index}]", item) for index, item in enumerate(given)]
    items += [("output", item) for item in body.relay_output or ()]
    offered = [*_offered_tools(body.tools or (), "tools"), *_mcp_tools(body)]
    known = {each.name for each in offered}
    for place, item in items:
        if item.type == "additional_tools":
            added = web.convert_field(item.tools or [], list[ResponsesTool], f"{place}.tools")
            offered += (new := [each for each in _offered_tools(added, f"{place}.tools") if each.name not in known])
            known.update(each.name for each in new)
    if len(offered) > limits.MAX_TOOLS:
        raise RequestError(f"tools is over the limit of {limits.MAX_TOOLS} tools", field="tools")
    effort = body.reasoning.effort if body.reasoning else None
    conversation = Conversation(
        "input",
        ([Message("system", [body.instructions])] if body.instructions else [])
        + _messages(items, body.relay_output is not None),
        list(map(_tool, offered)),
        _tool_choice(body, offered),
        reasoning_effort=effort,
        reasons=effort != "none" if effort else None,
        variables=body.chat_template_kwargs or {},
    )
    [choice] = await chat_choices(conversation, body, call, requested_grammar(body, "text.format", _text_schema(body)))
    return ResponsesReply(body, call, choice, {each.name: each for each in offered})


def _messages(items: Sequence[tuple[str, Item]], reads_mcp: bool) -> list[Message]:
    """An answer's reasoning, text and calls become one message. Items of tools that Baton lacks are passed over."""
    messages: list[Message] = []

    def answer() -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        return messages[-1]

    for place, item in items:
        match item.type or "message":
            case "message":
                if item.role not in ("system", "developer", "user", "assistant"):
                    raise RequestError(
                        f"{place}.role must be system, developer, user or assistant", field=f"{place}.role"
                    )
                parts = _parts(item.content, f"{place}.content")
                if item.role == "assistant" and not (answer().parts and not answer().calls):
                    answer().parts += parts
                else:
                    messages.append(Message(ROLES[item.role], parts))
            case "reasoning":
                texts = _parts(item.content or item.summary or "", f"{place}.content")
                if reasoning := [text for text in texts if text and isinstance(text, str)]:
                    answer().reasoning += reasoning
            case "function_call" | "custom_tool_call":
                answer().calls.append(_call(item, place))
            case "function_call_output" | "custom_tool_call_output":
                output = web.convert_field(item.output, str | list[ItemPart], f"{place}.output")
                messages.append(Message("tool", _parts(output, f"{place}.output"), call_id=item.call_id))
            case "mcp_call" if reads_mcp:
                if (result := _mcp_result(item, place)) is not None:
                    call_id = f"call_{len(messages):05}"  # the item has none, and this is the same in every round
                    answer().calls.append(_call(replace(item, call_id=call_id, namespace=item.server_label), place))
                    messages.append(Message("tool", [result], call_id=call_id))
            case "compaction":
                raise RequestError(
                    f"{place} was compacted by another server, and cannot be read", field=f"{place}.type"
                )
            case kind if not kind.endswith(_HOSTED_ITEM_ENDINGS):
                raise RequestError(f"{place}.type {kind!r} is not supported", field=f"{place}.type")
    return messages


def _call(item: Item, place: str) -> ToolCall:
    if not item.name:
        raise RequestError(f"{place}.name is required", field=f"{place}.name")
    if item.type == "custom_tool_call":
        return ToolCall(item.call_id, _flat_name(item.namespace, item.name), {CUSTOM_INPUT: item.input or ""})
    if not isinstance(item.arguments, str | dict | None):
        raise RequestError(f"{place}.arguments must be a string", field=f"{place}.arguments")
    return ToolCall(item.call_id, _flat_name(item.namespace, item.name), item.arguments or {})


def _mcp_result(item: Item, place: str) -> str | None:
    """None for a call that was cut off, and so never ran."""
    if error := item.error:
        return f"Error: {error.get('message') or error.get('content') if isinstance(error, dict) else error}"
    output: str | None = web.convert_field(item.output, str | None, f"{place}.output")
    return output


def _parts(content: str | list[ItemPart] | None, field: str) -> list[Part]:
    if content is None:
        raise RequestError(f"{field} is required", field=field)
    if isinstance(content, str):
        return [content]
    parts: list[Part] = []
    for index, part in enumerate(content):
        if part.type in _TEXT_PARTS:
            parts.append(part.text or part.refusal)
        elif part.type == "input_image" and part.image_url:
            parts.append(ImagePart(part.image_url))
        else:
            message = f"{field}[{index}] is not supported; give text, or an input_image with an image_url"
            raise RequestError(message, field=f"{field}[{index}]")
    return parts


def _offered_tools(tools: Sequence[ResponsesTool], field: str, namespace: str | None = None) -> Iterator[OfferedTool]:
    for index, tool in enumerate(tools):
        if tool.type not in (*_OWN_TOOL_TYPES, "namespace"):
            continue
        if not tool.name:
            raise RequestError(f"{field}[{index}].name is required", field=f"{field}[{index}].name")
        if tool.type != "namespace":
            yield OfferedTool(_flat_name(namespace, tool.name), tool, namespace)
        elif namespace is None:
            yield from _offered_tools(tool.tools or (), f"{field}[{index}].tools", tool.name)


def _mcp_tools(body: ResponsesBody) -> Iterator[OfferedTool]:
    """An MCP server is a namespace to the model."""
    for item in body.relay_output or ():
        if item.type == "mcp_list_tools" and body.relay_offers_mcp:
            for listed in item.tools or ():
                fields = listed | {"type": "mcp", "parameters": listed.get("input_schema")}
                tool = web.convert_field(fields, ResponsesTool, "mcp_list_tools")
                yield OfferedTool(_flat_name(item.server_label, tool.name or ""), tool, item.server_label)


def _flat_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _tool(offered: OfferedTool) -> Tool:
    """A custom tool takes raw text, so the model sees a function with one string argument."""
    tool = offered.tool
    if tool.type != "custom":
        return Tool(offered.name, tool.description, tool.parameters, bool(tool.strict))
    description, parameters = tool.description or "", _CUSTOM_PARAMETERS
    if tool.format and (definition := tool.format.definition):
        description += f"\nThe input must match this {tool.format.syntax} grammar:\n{definition}"
        if tool.format.syntax == "regex":
            parameters = parameters | {"properties": {CUSTOM_INPUT: {"type": "string", "pattern": f"^({definition})$"}}}
    return Tool(offered.name, description.lstrip(), parameters, is_strict=True)


def _tool_choice(body: ResponsesBody, offered: Sequence[OfferedTool]) -> ToolChoice:
    choice, allows_parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if any(item.type == "mcp_call" for item in body.relay_output or ()):  # any required call has been made
        choice = replace(choice, mode="auto") if isinstance(choice, ToolReference) and choice.tools else "auto"
    if isinstance(choice, str):
        return ToolChoice(choice, None, allows_parallel)

    def names(reference: ToolReference) -> list[str]:
        if reference.type == "mcp":
            listed = (each for each in offered if each.tool.type == "mcp" and each.namespace == reference.server_label)
            return [each.name for each in listed if reference.name in (None, each.tool.name)]
        if reference.type == "namespace":
            return [each.name for each in offered if each.namespace == reference.name]
        return [_flat_name(reference.namespace, reference.name or "")] if reference.type in _OWN_TOOL_TYPES else []

    if choice.type == "allowed_tools":
        listed = [name for each in choice.tools or () for name in names(each)]
        return ToolChoice(choice.mode or "auto", listed, allows_parallel)
    if choice.type not in _OWN_TOOL_TYPES and not (choice.type == "mcp" and body.relay_output):
        raise RequestError(
            f"tool_choice requires {choice.type}, a hosted tool that Baton cannot run", field="tool_choice"
        )
    return ToolChoice("required", names(choice), allows_parallel=False)


def _text_schema(body: ResponsesBody) -> Schema | None:
    if not (body.text and (wanted := body.text.format)) or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.schema is None:
        raise RequestError("text.format.schema is required", field="text.format.schema")
    return wanted.schema if wanted.type == "json_schema" else ANY_OBJECT
