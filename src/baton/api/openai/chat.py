"""`/v1/chat/completions`: reading the request."""

from typing import NamedTuple

from baton.api.call import CallContext
from baton.api.constraints import GrammarSpec, check_size, compile_grammar
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.chat_prompt import chat_prompt
from baton.api.openai.chat_reply import ChatReply, MessageParser
from baton.api.openai.common import check_model
from baton.api.openai.messages import AllowedTools, NamedTool, Tool
from baton.core.step import LogprobOptions
from baton.errors import RequestError
from baton.text.grammar import Lark
from baton.text.parsers import END_THINK, THINK, ReasoningParser, ToolCallParser
from baton.text.stop_scope import ChatLayout
from baton.text.tool_formats import ToolFormat


class _CallableTools(NamedTuple):
    """The tools that this answer may call."""

    tools: list[Tool]
    is_required: bool
    allows_parallel: bool


async def prepare(body: ChatBody, call: CallContext) -> ChatReply:
    call.check_generation()
    check_model(body.model, call)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
    model, callable_tools = call.model, _callable_tools(body)
    multimodal, is_reasoning = await chat_prompt(body, call, callable_tools.tools)
    content = body.grammar_spec()
    grammar = _answer_grammar(content, callable_tools, model.tool_format, is_reasoning)
    default_limit = model.checkpoint.generation_defaults.get("max_new_tokens")
    tool_markers = (model.tool_format.opener, model.tool_format.closer) if callable_tools.tools else ()
    prompt = body.as_prompt(
        call,
        multimodal.tokens,
        "messages",
        None if default_limit is None else int(default_limit),
        logprobs=LogprobOptions(body.top_logprobs or 0) if body.logprobs else None,
        constraint=await compile_grammar(grammar, model.grammars),
        is_json=bool(grammar and grammar.is_json),
        # A leading space is part of the answer if it continues a message, or if a regex or a grammar asks for it.
        starts_text=not body.continue_final_message and (content is None or content.is_json),
        chat_layout=ChatLayout(is_reasoning, model.tool_format if grammar and callable_tools.tools else None),
        markers=(THINK, END_THINK, *tool_markers),
        tiles=multimodal.tiles,
        images=multimodal.images,
    )
    names = {tool.function.name for tool in callable_tools.tools}

    def make_parser() -> MessageParser:
        return MessageParser(
            None if body.separate_reasoning is False else ReasoningParser(is_open=is_reasoning),
            ToolCallParser(model.tool_format, names) if names else None,
            holds_reasoning=body.stream_reasoning is False,
        )

    return ChatReply(body, call, await call.choices([prompt]), make_parser)


def _callable_tools(body: ChatBody) -> _CallableTools:
    tools = {tool.function.name: tool for tool in body.tools or ()}
    allows_parallel = body.parallel_tool_calls is not False
    if len(tools) < len(body.tools or ()):
        raise RequestError("tools has two functions of one name", field="tools")
    match body.tool_choice:
        case NamedTool(function):
            names, mode, allows_parallel = [function.name], "required", False
        case AllowedTools(subset):
            names, mode = [tool.function.name for tool in subset.tools], subset.mode
        case choice:
            names, mode = [] if choice == "none" else list(tools), choice or "auto"
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"tool_choice names {unknown[0]!r}, which is not in tools", field="tool_choice")
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, but there are no tools", field="tool_choice")
    return _CallableTools([tools[name] for name in names], mode == "required", allows_parallel)


def _answer_grammar(
    content: GrammarSpec | None, callable_tools: _CallableTools, tool_format: ToolFormat, is_reasoning: bool
) -> GrammarSpec | None:
    """Tool calls are constrained only if the request demands something of them, such as `strict`."""
    tools, is_required, allows_parallel = callable_tools
    is_enforced = bool(tools) and (
        is_required or not allows_parallel or bool(content) or any(tool.function.strict for tool in tools)
    )
    schemas = {tool.function.name: tool.arguments_schema for tool in tools}
    if is_enforced:
        check_size(schemas, "tools")
    elif content is None:
        return None

    def expression(lark: Lark) -> str:
        options = [] if content is None or is_required else [content.expression(lark)]
        if is_enforced:
            options.append(
                tool_format.expression(lark, schemas, many=allows_parallel, or_text=not is_required and content is None)
            )
        answer = lark.rule(" | ".join(options))
        return f'{lark.text_up_to(END_THINK)} "\\n\\n" {answer}' if is_reasoning else answer

    if content is None or is_required:
        return GrammarSpec("tools", expression, is_json=is_required)
    return GrammarSpec(content.field, expression, content.is_json)
