"""`/tokenize` and `/detokenize`."""

import asyncio
from typing import Annotated

from msgspec import Meta, Struct

from baton import limits
from baton.api.call import CallContext
from baton.api.chat.prompt import chat_prompt
from baton.api.openai.chat import conversation_of
from baton.api.openai.chat_body import ChatFields
from baton.api.params import TokenId, split_prompts, too_many_token_ids
from baton.api.reply import Json
from baton.errors import RequestError


class TokenizeBody(ChatFields, kw_only=True):
    """A prompt, or the messages of a chat."""

    prompt: str | Annotated[list[str], Meta(max_length=limits.MAX_CHOICES)] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[TokenId | list[TokenId]]
    skip_special_tokens: bool | None = None


async def tokenize(body: TokenizeBody, call: CallContext) -> Json:
    if body.prompt is None:
        return await _tokenize_chat(body, call)
    if body.messages:
        raise RequestError("prompt and messages cannot be combined; give one", field="prompt")
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    await call.check_token_count(texts, "prompt")
    tokens = await call.tokenize(
        texts, "prompt", add_special_tokens=body.add_special_tokens is not False, must_fit=False
    )
    if sum(counts := list(map(len, tokens))) > limits.MAX_TOKEN_IDS:
        raise too_many_token_ids("prompt")
    found = (
        {"tokens": tokens[0], "count": counts[0]}
        if isinstance(body.prompt, str)
        else {"tokens": tokens, "count": counts}
    )
    return {**found, "max_model_len": call.model.sizes.context_length}


async def _tokenize_chat(body: TokenizeBody, call: CallContext) -> Json:
    if not body.messages:
        raise RequestError("prompt or messages is required", field="prompt")
    if body.add_special_tokens:
        raise RequestError("add_special_tokens is for a prompt; a chat has its template's", field="add_special_tokens")
    conversation = conversation_of(body, call)
    if body.add_generation_prompt is not None:
        conversation.variables["add_generation_prompt"] = body.add_generation_prompt
    tokens = (await chat_prompt(conversation, call, must_fit=False)).multimodal.tokens
    return {"tokens": tokens, "count": len(tokens), "max_model_len": call.model.sizes.context_length}


async def detokenize(body: DetokenizeBody, call: CallContext) -> Json:
    sequences = await call.tokenize(await asyncio.to_thread(split_prompts, body.tokens, "tokens"), "tokens")
    texts = await asyncio.to_thread(_decode, sequences, call, body.skip_special_tokens is not False)
    return {"text": texts if body.tokens and isinstance(body.tokens[0], list) else texts[0]}


def _decode(sequences: list[list[int]], call: CallContext, skip_special_tokens: bool) -> list[str]:
    tokenizer = call.model.tokenizer
    for tokens in sequences:
        call.check_vocabulary(tokens, "tokens")
    if sum(len(tokenizer.token_bytes(token)) for tokens in sequences for token in tokens) > limits.MAX_BODY_BYTES:
        raise RequestError(f"tokens spell a text over the limit of {limits.MAX_BODY_BYTES} bytes", field="tokens")
    return [tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens) for tokens in sequences]
