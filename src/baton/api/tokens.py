"""`/tokenize` and `/detokenize`."""

import asyncio
from typing import Annotated

from msgspec import Meta, Struct

from baton import limits
from baton.api.call import Call
from baton.api.params import TokenId, split_prompts
from baton.api.reply import Json


class TokenizeBody(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=limits.MAX_CHOICES)]
    add_special_tokens: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[TokenId | list[TokenId]]
    skip_special_tokens: bool | None = None


async def tokenize(body: TokenizeBody, call: Call) -> Json:
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    tokens = await call.tokenize(
        texts, "prompt", add_special_tokens=body.add_special_tokens is not False, must_fit=False
    )
    counts = list(map(len, tokens))
    found = (
        {"tokens": tokens[0], "count": counts[0]}
        if isinstance(body.prompt, str)
        else {"tokens": tokens, "count": counts}
    )
    return {**found, "max_model_len": call.model.sizes.context_length}


async def detokenize(body: DetokenizeBody, call: Call) -> Json:
    sequences = await call.tokenize(split_prompts(body.tokens, "tokens"), "tokens")
    for tokens in sequences:
        call.check_vocabulary(tokens, "tokens")
    decode, skip = call.model.tokenizer.decode, body.skip_special_tokens is not False
    texts = await asyncio.to_thread(lambda: [decode(tokens, skip_special_tokens=skip) for tokens in sequences])
    return {"text": texts if body.tokens and isinstance(body.tokens[0], list) else texts[0]}
