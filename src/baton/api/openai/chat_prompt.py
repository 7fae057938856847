"""`/v1/chat/completions`: from messages to the tokens of a prompt."""

import asyncio
from functools import partial

from baton.api.call import Call
from baton.api.images import Illustrated, illustrate, vision_for
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.messages import TOKEN_BREAK, Tool
from baton.api.reply import Json
from baton.engine.model import LoadedModel
from baton.errors import RequestError
from baton.models.tiling import PLACEHOLDER
from baton.text.parsers import THINK
from baton.text.tool_formats import describe_tools_in_text

_INLINE_MESSAGES = 64  # more might keep streams waiting while the template runs


async def chat_prompt(body: ChatBody, call: Call, tools: list[Tool]) -> tuple[Illustrated, bool]:
    """The prompt, and whether it ends inside a reasoning block."""
    model = call.model
    if sources := [source for message in body.messages for source in message.image_sources]:
        vision_for(call, "messages")
    render = partial(_render, body, model, tools)
    text = render() if len(body.messages) <= _INLINE_MESSAGES else await asyncio.to_thread(render)
    pieces = text.split(TOKEN_BREAK) if model.checkpoint.vision else [text]
    encoded = await call.tokenize(pieces, "messages", add_special_tokens=False)  # the template has added them
    shown = Illustrated([token for piece in encoded for token in piece])
    if sources:
        [shown] = await illustrate(call, [shown.tokens], [sources], "messages")
    return shown, text.rstrip().endswith(THINK)


def _render(body: ChatBody, model: LoadedModel, tools: list[Tool]) -> str:
    image_mark = PLACEHOLDER if model.checkpoint.vision else None
    messages = [message.for_template(image_mark) for message in body.messages]
    described = [tool.for_template() for tool in tools]
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise RequestError("continue_final_message needs the assistant's message last", field="continue_final_message")
    variables = _reasoning_variables(body.reasoning_effort, model) | (body.chat_template_kwargs or {})
    if "tools" not in model.template.variables:
        messages = describe_tools_in_text(messages, described, model.tool_format)
    variables = {"tools": described or None, **variables}
    return model.template.render(
        messages, variables, continue_last=bool(body.continue_final_message), image_mark=image_mark
    )


def _reasoning_variables(effort: str | None, model: LoadedModel) -> Json:
    offered: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables = {name: value for name, value in offered.items() if effort and name in model.template.variables}
    if effort and effort != "none" and not variables:
        raise RequestError("reasoning_effort means nothing to this model's chat template", field="reasoning_effort")
    return variables
