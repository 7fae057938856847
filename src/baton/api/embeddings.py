"""`/v1/embeddings` and `/encode`: a prompt's last hidden states, pooled into one vector."""

import base64
import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from baton import limits
from baton.api.body import choose_adapter
from baton.api.call import CallContext, OutOfVocabulary, Prompt, TokenLimit
from baton.api.lazy_json import LazyList
from baton.api.params import GenerationParams, Name, Priority, RequestBody, TokenId, Unsupported, split_prompts
from baton.api.pooling_inputs import PoolingInput, read_texts
from baton.api.reply import Json, Reply
from baton.api.sglang.generate import choose_input, prompt_ids
from baton.core.request import Namespace
from baton.core.step import LogprobOptions
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.runtime.tasks import TimeSlice

_HIDDEN_STATE = LogprobOptions(hidden_state=True)
_FOREIGN_IDS_HINT = (
    "these may be another tokenizer's ids, so send text; "
    "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class PromptOnlyBody(RequestBody, kw_only=True):
    """What all routes that generate nothing take."""

    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31)] | None = None  # -1 is the context length
    rid: Name | list[Name] | None = None
    priority: Priority | None = None
    cache_salt: Name | None = None
    lora_path: Name | None = None
    image_data: Unsupported = None


class PoolingBody(PromptOnlyBody, kw_only=True):
    pooling: Literal["last", "mean"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None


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
    return _NativeReply(body, call, choices, prompt_ids(body.rid, call, len(choices)), is_batch)


async def make_choices(body: PoolingBody, call: CallContext, given: list[str | list[int]], field: str) -> list[Choice]:
    model, hidden_size = call.model.checkpoint.pooling_model, call.model.checkpoint.hidden_size
    if model and model.classifier:
        raise RequestError(f"this model gives no embeddings; {call.routes_hint}", field="model")
    if model and body.pooling not in (None, model.pooling):
        raise RequestError(f"pooling cannot change, since this model was trained with {model.pooling}", field="pooling")
    if (body.dimensions or 0) > hidden_size:
        raise RequestError(f"dimensions is over the model's {hidden_size}", field="dimensions")
    inputs = await read_texts(call, given, field, body.truncate_prompt_tokens)
    if model or body.pooling != "mean":
        return await prompt_only_choices(body, call, inputs, field)
    # The limit is per prompt, since its hidden states are dropped as soon as they are pooled.
    most_tokens = limits.MAX_POOLED_VALUES // hidden_size
    if call.enforces_limits and (longest := max(len(each.tokens) for each in inputs)) > most_tokens:
        message = f"{field} has {longest} tokens, over this model's limit of {most_tokens} for mean pooling"
        raise RequestError(message, field=field)
    return await prompt_only_choices(body, call, inputs, field, score_from=1)


async def prompt_only_choices(
    body: PromptOnlyBody,
    call: CallContext,
    inputs: list[PoolingInput],
    field: str,
    *,
    logprobs: LogprobOptions = _HIDDEN_STATE,
    score_from: int | None = None,
) -> list[Choice]:
    params, namespace = GenerationParams(temperature=0, repetition_penalty=1), Namespace(body.cache_salt or "")
    return await call.choices(
        [
            Prompt(
                tokens,
                field,
                params,
                TokenLimit(field, 0),
                rid,
                logprobs=logprobs,
                score_from=score_from,
                namespace=namespace,
                priority=body.priority or 0,
                adapter=body.lora_path,
                token_types=token_types,
            )
            for (tokens, token_types), rid in zip(inputs, prompt_ids(body.rid, call, len(inputs)), strict=True)
        ]
    )


def unit_length(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    length = math.sqrt(math.fsum((vector * vector).tolist()))  # a BLAS would sum in an order of its own
    return vector / (length or 1)


def usage(choices: list[Choice]) -> Json:
    return dict.fromkeys(["prompt_tokens", "total_tokens"], sum(len(choice.request.prompt) for choice in choices))


class PooledReply(Reply):
    def __init__(self, body: PoolingBody, call: CallContext, choices: list[Choice]) -> None:
        super().__init__(choices)
        model = call.model.checkpoint.pooling_model
        self._dimensions, self._normalizes = body.dimensions, model is None or model.normalizes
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
        self.vectors[choice.index] = (unit_length(pooled) if self._normalizes else pooled).astype("<f4")

    def lazy_whole(self) -> object:
        return LazyList(self.vectors[choice.index].tolist() for choice in self.choices)


class _OpenAIReply(PooledReply):
    def __init__(self, body: EmbeddingBody, call: CallContext, choices: list[Choice]) -> None:
        super().__init__(body, call, choices)
        self._model_name = body.model or call.model.config.model_name
        self._as_base64 = body.encoding_format == "base64"

    def lazy_whole(self) -> Json:
        data = LazyList(
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.tobytes()).decode() if self._as_base64 else vector.tolist(),
            }
            for index, vector in sorted(self.vectors.items())
        )
        return {
            "object": "list",
            "data": data,
            "model": self._model_name,
            "usage": usage(self.choices),
            "metadata": self._metadata(),
        }


class _NativeReply(PooledReply):
    def __init__(
        self, body: EncodeBody, call: CallContext, choices: list[Choice], ids: list[str], is_batch: bool
    ) -> None:
        super().__init__(body, call, choices)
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
