"""From a conversation to the engine's choices: the prompt, the layout of the answer, and its grammar."""

from dataclasses import replace
from functools import partial

from baton.api.body import GenerationBody, check_model
from baton.api.call import CallContext, run_tokenizer
from baton.api.chat.conversation import Conversation
from baton.api.chat.prompt import chat_prompt
from baton.api.constraints import GrammarSpec, check_size, is_within_size
from baton.core.step import LogprobOptions
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.text.chat.grammar import AnswerRules, answer_expression
from baton.text.chat.parser import AnswerLayout
from baton.text.grammar import Matcher

_PREDICTION_CHARS = 2**17


async def chat_choices(
    conversation: Conversation,
    body: GenerationBody,
    call: CallContext,
    content: GrammarSpec | None,
    *,
    logprobs: LogprobOptions | None = None,
    keeps_markup: bool = False,
    prediction: str = "",
) -> list[Choice]:
    """`content` is the grammar of the answer's text, if the request has one."""
    call.check_generation()
    check_model(body.model, call)
    chat_format, tools = call.model.chat_format, conversation.callable_tools
    multimodal, ending = await chat_prompt(conversation, call)
    markers = chat_format.reasoning
    is_closed = conversation.continues_last or (not markers.text_openers and ending.endswith(markers.closer))
    layout = AnswerLayout(
        replace(markers, text_openers=()) if conversation.continues_last else markers,
        is_reasoning=ending.endswith(markers.opener.rstrip()) or (markers.starts_open and not is_closed),
        keeps_markup=keeps_markup,
        tool_format=chat_format.tool_format if tools else None,
        schemas={tool.name: tool.arguments_schema for tool in tools},
    )
    is_json = conversation.tool_choice.mode == "required" or bool(content and content.is_json)
    # A regex or an EBNF grammar describes the whole answer, and may have reasoning of its own.
    may_reason = chat_format.is_reasoner and not is_closed and (is_json or not content or bool(markers.text_openers))
    default_limit = call.model.checkpoint.generation_defaults.get("max_new_tokens")
    prompt = body.as_prompt(
        call,
        multimodal.tokens,
        conversation.field,
        None if default_limit is None else int(default_limit),
        logprobs=logprobs,
        constraint=await _constraint(conversation, body, call, content, layout, may_reason),
        is_json=is_json,
        stop_strings=call.model.template.stop_strings,
        stop_token_ids=call.model.template.stop_token_ids,
        # A leading space is part of the answer if it continues a message, or if a regex or a grammar asks for it.
        starts_text=not conversation.continues_last and (content is None or content.is_json),
        answer_layout=layout,
        marker_tokens=chat_format.reasoning_tokens.union(chat_format.tool_tokens if tools else ()),
        prediction=await _prediction_tokens(prediction, call),
        tiles=multimodal.tiles,
        images=multimodal.images,
    )
    return await call.choices([prompt])


async def _prediction_tokens(text: str, call: CallContext) -> list[int]:
    if not text or call.prefill_only:
        return []
    encode = partial(call.model.tokenizer.encode, [text[:_PREDICTION_CHARS]], add_special_tokens=False)
    [tokens] = await run_tokenizer(encode, min(len(text), _PREDICTION_CHARS))
    return [token for token in tokens if token < call.model.checkpoint.vocab_size]


async def _constraint(
    conversation: Conversation,
    body: GenerationBody,
    call: CallContext,
    content: GrammarSpec | None,
    layout: AnswerLayout,
    may_reason: bool,
) -> Matcher | None:
    """Every call follows its format. Its arguments follow their schema if the request demands something of them."""
    tools, choice, compiler = conversation.callable_tools, conversation.tool_choice, call.model.grammars
    is_required, strict = choice.mode == "required", {tool.name: True for tool in tools if tool.is_strict}
    demands_calls = bool(tools) and (is_required or bool(content) or not choice.allows_parallel)
    is_demanded = bool(content or strict or demands_calls)
    # A grammar decides where an answer ends, so an optional one is left out with `min_tokens` or `ignore_eos`.
    if not is_demanded and (
        not tools or body.min_tokens or body.ignore_eos or (await compiler.vocabulary_info()).error
    ):
        return None
    check_size({name: layout.schemas[name] for name in strict}, "tools")
    expression = content.expression if content and not is_required else None
    rules = AnswerRules(may_reason, expression, is_required, choice.allows_parallel, strict)
    field = content.field if content and expression else "tools"
    # A model whose template knows no tools was not trained on them, and needs the schemas' help.
    needs_schemas = demands_calls or not call.model.chat_format.traits.shows_tools
    if needs_schemas and len(strict) < len(tools) and is_within_size(layout.schemas):
        lenient = rules._replace(enforced=dict.fromkeys(layout.schemas, False) | strict)
        try:
            return await compiler.compile(partial(answer_expression, layout=layout, rules=lenient), field)
        except RequestError as error:  # nobody asked to have those schemas enforced, so they fail no request
            if error.status != 400:
                raise
    if strict and expression:  # so that an error names the field at fault
        await compiler.compile(expression, field)
        field = "tools"
    return await compiler.compile(partial(answer_expression, layout=layout, rules=rules), field)
