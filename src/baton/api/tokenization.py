"""`/tokenize` and `/detokenize`."""

import asyncio
from typing import Annotated

from msgspec import Meta, Struct

from baton import limits
from baton.api.call import CallContext
from baton.api.params import TokenId, split_prompts
from baton.api.reply import Json
from baton.errors import RequestError

_TOKENS_PER_CHAR = 4  # one for each byte


class TokenizeBody(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=limits.MAX_CHOICES)]
    add_special_tokens: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[TokenId | list[TokenId]]
    skip_special_tokens: bool | None = None


async def tokenize(body: TokenizeBody, call: CallContext) -> Json:
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    too_many = RequestError(f"prompt is over the limit of {limits.MAX_TOKEN_IDS} token ids in all", field="prompt")
    may_be_too_many = limits.MAX_TOKEN_IDS // _TOKENS_PER_CHAR < sum(map(len, texts)) <= limits.MAX_TEXT_CHARS
    if may_be_too_many and await asyncio.to_thread(call.model.tokenizer.has_more_tokens, texts, limits.MAX_TOKEN_IDS):
        raise too_many
    tokens = await call.tokenize(
        texts, "prompt", add_special_tokens=body.add_special_tokens is not False, must_fit=False
    )
    if sum(counts := list(map(len, tokens))) > limits.MAX_TOKEN_IDS:
        raise too_many
    found = (
        {"tokens": tokens[0], "count": counts[0]}
        if isinstance(body.prompt, str)
        else {"tokens": tokens, "count": counts}
    )
    return {**found, "max_model_len": call.model.sizes.context_length}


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
