"""`/v1/embeddings` and `/encode`: a prompt's last hidden states, pooled into one vector of unit length."""

import base64
import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from baton import limits
from baton.api.call import CallContext, OutOfVocabulary, Prompt, TokenLimit
from baton.api.lazy_json import LazyList
from baton.api.openai.common import choose_adapter
from baton.api.params import GenerationParams, Name, Priority, RequestBody, TokenId, Unsupported, split_prompts
from baton.api.reply import Json, Reply
from baton.api.sglang.generate import choose_input, prompt_ids
from baton.core.request import Namespace
from baton.core.step import LogprobOptions
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.runtime.tasks import TimeSlice

_FOREIGN_IDS_HINT = (
    "these may be another tokenizer's ids, so send text; "
    "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class PoolingBody(RequestBody, kw_only=True):
    pooling: Literal["last", "mean"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    rid: Name | list[Name] | None = None
    priority: Priority | None = None
    cache_salt: Name | None = None
    lora_path: Name | None = None
    image_data: Unsupported = None


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | list[TokenId | str | list[TokenId]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None


class EncodeBody(PoolingBody, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None


async def prepare_openai(body: EmbeddingBody, call: CallContext) -> Reply:
    body.lora_path = choose_adapter(body.model, body.lora_path, call)
    try:
        return _OpenAIReply(body, call, await make_choices(body, call, split_prompts(body.input, "input"), "input"))
    except OutOfVocabulary as error:
        raise RequestError(f"{error.message}; {_FOREIGN_IDS_HINT}", field=error.field) from None


async def prepare_native(body: EncodeBody, call: CallContext) -> Reply:
    field, given, is_batch = choose_input({"text": body.text, "input_ids": body.input_ids})
    choices = await make_choices(body, call, split_prompts(given, field), field)
    return _NativeReply(body, choices, prompt_ids(body.rid, call, len(choices)), is_batch)


async def make_choices(body: PoolingBody, call: CallContext, given: list[str | list[int]], field: str) -> list[Choice]:
    if (body.dimensions or 0) > (hidden_size := call.model.checkpoint.hidden_size):
        raise RequestError(f"dimensions is over the model's {hidden_size}", field="dimensions")
    prompts = await call.tokenize(given, field)
    # The limit is per prompt, since its hidden states are dropped as soon as they are pooled.
    most_tokens = limits.MAX_POOLED_VALUES // hidden_size
    if call.enforces_limits and body.pooling == "mean" and (longest := max(map(len, prompts))) > most_tokens:
        message = f"{field} has {longest} tokens, over this model's limit of {most_tokens} for mean pooling"
        raise RequestError(message, field=field)
    return await call.choices(
        [
            Prompt(
                tokens,
                field,
                GenerationParams(temperature=0),
                TokenLimit(field, 0),
                rid,
                logprobs=LogprobOptions(hidden_state=True),
                score_from=1 if body.pooling == "mean" else None,
                namespace=Namespace(body.cache_salt or ""),
                priority=body.priority or 0,
                adapter=body.lora_path,
            )
            for tokens, rid in zip(prompts, prompt_ids(body.rid, call, len(given)), strict=True)
        ]
    )


class PooledReply(Reply):
    def __init__(self, body: PoolingBody, choices: list[Choice]) -> None:
        super().__init__(choices)
        self._dimensions = body.dimensions
        self.vectors: dict[int, NDArray[np.float32]] = {}

    async def advance(self, choice: Choice, text: str) -> None:
        """A choice has one output, which ends it."""
        scores, time_slice = (*choice.prompt.logprobs, *choice.logprobs), TimeSlice()
        choice.forget_scores()  # a large batch must not keep every token's state
        states = (np.frombuffer(score.hidden_state, np.float32)[: self._dimensions] for score in scores)
        total = next(states).astype(np.float64)
        for state in states:
            total += state
            await time_slice.yield_if_spent()
        pooled = total / len(scores)
        length = math.sqrt(math.fsum((pooled * pooled).tolist()))  # a BLAS would sum in an order of its own
        self.vectors[choice.index] = (pooled / (length or 1)).astype("<f4")

    def lazy_whole(self) -> object:
        return LazyList(self.vectors[choice.index].tolist() for choice in self.choices)


class _OpenAIReply(PooledReply):
    def __init__(self, body: EmbeddingBody, call: CallContext, choices: list[Choice]) -> None:
        super().__init__(body, choices)
        self._model_name = body.model or call.model.config.model_name
        self._as_base64 = body.encoding_format == "base64"

    def lazy_whole(self) -> Json:
        tokens = sum(len(choice.request.prompt) for choice in self.choices)
        data = LazyList(
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.tobytes()).decode() if self._as_base64 else vector.tolist(),
            }
            for index, vector in sorted(self.vectors.items())
        )
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        metadata = {"weight_version": self.choices[0].weight_version}
        return {"object": "list", "data": data, "model": self._model_name, "usage": usage, "metadata": metadata}


class _NativeReply(PooledReply):
    def __init__(self, body: EncodeBody, choices: list[Choice], ids: list[str], is_batch: bool) -> None:
        super().__init__(body, choices)
        self._ids = ids
        self._is_batch = is_batch

    def lazy_whole(self) -> Json | LazyList:
        answers = (
            {
                "embedding": self.vectors[choice.index].tolist(),
                "meta_info": {
                    "id": rid,
                    "prompt_tokens": len(choice.request.prompt),
                    "weight_version": choice.weight_version,
                },
            }
            for choice, rid in zip(self.choices, self._ids, strict=True)
        )
        return LazyList(answers) if self._is_batch else next(answers)
