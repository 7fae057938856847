"""`/v1/chat/completions`: from messages to the tokens of a prompt."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from baton import limits
from baton.api.call import CallContext, run_tokenizer
from baton.api.images import MultimodalPrompt, insert_images, vision_for
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.messages import Tool
from baton.api.reply import Json
from baton.engine.model import LoadedModel
from baton.errors import RequestError
from baton.text.control_tokens import RenderedPrompt
from baton.text.parsers import THINK
from baton.text.sandbox import OverBudget, RenderBudget
from baton.text.template import IMAGE_TAG
from baton.text.tool_formats import describe_tools_in_text

# A chat within this budget takes less time on the event loop than a hop to another thread.
_inline_budget = partial(RenderBudget, values=2048, chars=2**16, seconds=0.002)
_INLINE_TOKENS = 2**14
# Separate from the default pool, so that tokenizing never waits for a slow template.
_RENDER_THREADS = ThreadPoolExecutor(4, "baton-templates")


async def chat_prompt(body: ChatBody, call: CallContext, tools: list[Tool]) -> tuple[MultimodalPrompt, bool]:
    """The prompt, and whether it ends inside a reasoning block."""
    if sum(len(message.tool_calls or ()) for message in body.messages) > limits.MAX_TOOL_CALLS:
        raise RequestError(f"messages is over the limit of {limits.MAX_TOOL_CALLS} tool calls", field="messages")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise RequestError("continue_final_message needs the assistant's message last", field="continue_final_message")
    if sources := [source for message in body.messages for source in message.image_sources]:
        vision_for(call, "messages")
    prompt = await _within_budget(partial(_render, body, call.model, tools, call.routing_fields.entry_time()))
    multimodal = MultimodalPrompt(await _tokenize(prompt, call))
    if sources:
        [multimodal] = await insert_images(call, [multimodal.tokens], [sources], "messages")
    return multimodal, prompt.text.rstrip().endswith(THINK)


async def _within_budget(render: Callable[[RenderBudget], RenderedPrompt]) -> RenderedPrompt:
    """Tries on the event loop, and starts again on a thread if the chat proves large or slow."""
    with suppress(OverBudget):
        return render(_inline_budget())
    budget = RenderBudget()
    try:
        return await asyncio.get_running_loop().run_in_executor(_RENDER_THREADS, render, budget)
    finally:
        budget.is_cancelled = True


async def _tokenize(prompt: RenderedPrompt, call: CallContext) -> list[int]:
    [tokens] = await call.tokenize([prompt.text], "messages", add_special_tokens=False)  # the template has added them
    control_tokens = call.model.template.control_tokens
    check = partial(control_tokens.are_all_trusted, prompt, tokens)
    if check() if len(tokens) <= _INLINE_TOKENS else await asyncio.to_thread(check):
        return tokens
    return await run_tokenizer(partial(control_tokens.encode, prompt), len(prompt.text))


def _render(
    body: ChatBody, model: LoadedModel, tools: list[Tool], now: datetime, budget: RenderBudget
) -> RenderedPrompt:
    template, vision = model.template, model.checkpoint.vision
    reads_images = vision is not None

    def trust(value: Any) -> Any:
        """Keeps the control tokens in the model's own earlier output, except for image placeholders."""
        if isinstance(value, dict):
            return {trust(key): trust(item) for key, item in value.items()}
        if isinstance(value, list):
            return [trust(item) for item in value]
        if not isinstance(value, str):
            return value
        pieces: list[str] = []
        for piece in template.control_tokens.trusted_pieces(value, vision.placeholder if vision else ""):
            if pieces:
                budget.read(None)  # each control token counts as a value
            pieces.append(piece)
        return "".join(pieces)

    messages = [message.for_template(budget, trust, IMAGE_TAG if reads_images else None) for message in body.messages]
    described = [tool.for_template() for tool in tools]
    variables = _reasoning_variables(body.reasoning_effort, model) | (body.chat_template_kwargs or {})
    budget.read([described, variables])
    if "tools" not in template.variables:
        messages = describe_tools_in_text(messages, described, model.tool_format, template.control_tokens.trust)
    return template.render(
        messages,
        {"tools": described or None, **variables},
        now,
        budget,
        continue_last=bool(body.continue_final_message),
        reads_images=reads_images,
    )


def _reasoning_variables(effort: str | None, model: LoadedModel) -> Json:
    offered: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables = {name: value for name, value in offered.items() if effort and name in model.template.variables}
    if effort and effort != "none" and not variables:
        raise RequestError("reasoning_effort means nothing to this model's chat template", field="reasoning_effort")
    return variables
