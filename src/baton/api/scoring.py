"""`/v1/rerank`, `/v1/score` and `/v1/classify`."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from baton import limits
from baton.api.body import choose_adapter
from baton.api.call import CallContext
from baton.api.embeddings import PromptOnlyBody, prompt_only_choices, unit_length, usage
from baton.api.lazy_json import LazyList
from baton.api.params import TokenId, Unsupported, split_prompts
from baton.api.pooling_inputs import Text, read_pairs, read_texts
from baton.api.reply import Json, Reply
from baton.core.step import LogprobOptions
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.models.pooling import Classifier, ScoreFunction
from baton.ops.elementary import exp

_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Rows = list[list[float]]


class Document(Struct):
    text: str


class RerankBody(PromptOnlyBody, kw_only=True):
    query: str
    documents: list[str | Document]
    model: str | None = None
    top_n: _Count | None = None
    return_documents: bool | None = None  # true unless it is false
    max_tokens_per_doc: _Count | None = None
    instruct: str | None = None  # the task, for Qwen3-Reranker
    rank_fields: Unsupported = None
    max_chunks_per_doc: Unsupported = None


class ScoreBody(PromptOnlyBody, kw_only=True):
    query: str | list[TokenId]
    items: str | list[str | list[TokenId]]
    model: str | None = None
    label_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=limits.MAX_LISTED_TOKENS)] | None = None
    apply_softmax: bool | None = None
    item_first: bool | None = None


class ClassifyBody(PromptOnlyBody, kw_only=True):
    input: str | list[TokenId | str | list[TokenId]]
    model: str | None = None


class _ScoredReply(Reply):
    """`describe` makes the route's own fields from each prompt's output row."""

    def __init__(
        self, call: CallContext, model: str | None, choices: list[Choice], describe: Callable[[], Json]
    ) -> None:
        super().__init__(choices)
        self._head = {"id": call.id, "model": model or call.model.config.model_name}
        self._describe = describe

    def lazy_whole(self) -> Json:
        return self._head | self._describe() | {"usage": usage(self.choices), "metadata": self._metadata()}


async def prepare_rerank(body: RerankBody, call: CallContext) -> Reply:
    body.lora_path = choose_adapter(body.model, body.lora_path, call)
    classifier, texts = _classifier(call), [each if isinstance(each, str) else each.text for each in body.documents]
    if call.model.generates or (classifier and len(classifier.labels) > 2):
        raise RequestError(f"this model gives no relevance score; {_hint(call)}", field="model")
    model = call.model.checkpoint.pooling_model
    if body.instruct is not None and not (model and classifier and not model.is_encoder):
        raise RequestError("instruct is only for Qwen3-Reranker", field="instruct")
    if body.max_tokens_per_doc and not classifier:
        raise RequestError(
            "max_tokens_per_doc is only for rerankers; use truncate_prompt_tokens", field="max_tokens_per_doc"
        )
    # Asking to cut documents is asking for truncation, also where that leaves a pair too long.
    truncate = body.truncate_prompt_tokens or (-1 if body.max_tokens_per_doc else body.truncate_prompt_tokens)
    options = {"document_tokens": body.max_tokens_per_doc, "instruct": body.instruct}
    choices = await _pair_choices(body, call, body.query, texts, "documents", truncate, **options)

    def describe() -> Json:
        rows = (
            [_scores(_output(each), classifier.score_function) for each in choices] if classifier else _cosines(choices)
        )
        order = sorted(range(len(texts)), key=lambda index: -rows[index][-1])[: body.top_n]
        results = (
            {"index": index, "relevance_score": rows[index][-1]}
            | ({} if body.return_documents is False else {"document": {"text": texts[index]}})
            for index in order
        )
        return {"results": LazyList(results)}

    return _ScoredReply(call, body.model, choices, describe)


async def prepare_score(body: ScoreBody, call: CallContext) -> Reply:
    body.lora_path = choose_adapter(body.model, body.lora_path, call)
    classifier, items = _classifier(call), split_prompts(body.items, "items") if body.items != [] else []
    if not call.model.generates:
        for name in ("label_token_ids", "item_first", *["apply_softmax"] * (classifier is None)):
            if getattr(body, name):
                raise RequestError(f"{name} does nothing for this model; {call.routes_hint}", field=name)
        choices = await _pair_choices(body, call, body.query, items, "items", body.truncate_prompt_tokens)
    else:
        choices = await _label_choices(body, call, items)

    def describe() -> Json:
        if not (call.model.generates or classifier):
            return {"object": "scoring", "scores": _cosines(choices)}
        rows = (_output(each) if classifier else list(each.logprobs[0].requested) for each in choices)
        if body.apply_softmax:
            return {"object": "scoring", "scores": LazyList(_scores(row, "softmax") for row in rows)}
        return {"object": "scoring", "scores": LazyList(row if classifier else list(map(exp, row)) for row in rows)}

    return _ScoredReply(call, body.model, choices, describe)


async def prepare_classify(body: ClassifyBody, call: CallContext) -> Reply:
    body.lora_path = choose_adapter(body.model, body.lora_path, call)
    if (classifier := _classifier(call)) is None:
        raise RequestError(f"this model has no labels; {call.routes_hint}", field="model")
    if classifier.needs_pairs:
        raise RequestError("this model judges a query and a document; use /v1/rerank or /v1/score", field="model")
    inputs = await read_texts(call, split_prompts(body.input, "input"), "input", body.truncate_prompt_tokens)
    choices = await prompt_only_choices(body, call, inputs, "input")

    def describe_one(choice: Choice) -> Json:
        probs = _scores(_output(choice), "softmax" if classifier.score_function == "softmax" else "sigmoid")
        label = classifier.labels[probs.index(max(probs))]
        return {"index": choice.index, "label": label, "probs": probs, "num_classes": len(probs)}

    return _ScoredReply(
        call, body.model, choices, lambda: {"object": "list", "data": LazyList(map(describe_one, choices))}
    )


def _classifier(call: CallContext) -> Classifier | None:
    return model.classifier if (model := call.model.checkpoint.pooling_model) else None


def _hint(call: CallContext) -> str:
    return "it has several labels, for /v1/classify and /v1/score" if _classifier(call) else call.routes_hint


async def _pair_choices(
    body: PromptOnlyBody,
    call: CallContext,
    query: Text,
    documents: Sequence[Text],
    field: str,
    truncate: int | None,
    **options: Any,
) -> list[Choice]:
    """A choice for each pair. An embedding model has one for each document, and then one for the query."""
    if _classifier(call):
        inputs = await read_pairs(call, query, documents, field, truncate, **options)
    else:
        inputs = await read_texts(call, documents, field, truncate) + await read_texts(call, [query], "query", truncate)
    return await prompt_only_choices(body, call, inputs, field)


async def _label_choices(body: ScoreBody, call: CallContext, items: list[Text]) -> list[Choice]:
    """A generative model scores the labels as the token that follows the query and an item."""
    query: Any = body.query
    if not body.label_token_ids:
        raise RequestError("label_token_ids is required, since this model is generative", field="label_token_ids")
    if any(type(item) is not type(query) for item in items):
        raise RequestError("query and items must all be text, or all be token ids", field="items")
    if call.enforces_limits and len(query) * len(items) > (
        most := limits.MAX_TEXT_CHARS if isinstance(query, str) else limits.MAX_TOKEN_IDS
    ):
        raise RequestError(f"the query's length times the items is over the limit of {most}", field="query")
    if call.enforces_limits and len(body.label_token_ids) * len(items) > limits.MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"labels times items is over the limit of {limits.MAX_PROMPT_LOGPROBS}", field="label_token_ids"
        )
    call.check_vocabulary(body.label_token_ids, "label_token_ids")
    joined = [item + query if body.item_first else query + item for item in items]
    inputs = await read_texts(call, joined, "items", body.truncate_prompt_tokens)
    return await prompt_only_choices(
        body, call, inputs, "items", logprobs=LogprobOptions(token_ids=tuple(body.label_token_ids))
    )


def _output(choice: Choice) -> list[float]:
    values: list[float] = np.frombuffer(choice.logprobs[0].hidden_state, np.float32).tolist()
    return values


def _cosines(choices: list[Choice]) -> _Rows:
    *documents, query = (unit_length(np.array(_output(choice))) for choice in choices)
    return [[math.fsum((document * query).tolist())] for document in documents]


def _scores(logits: list[float], function: ScoreFunction) -> list[float]:
    if function == "sigmoid":
        return [_scores([0, logit], "softmax")[1] for logit in logits]
    if function == "identity":
        return logits
    peak = max(logits)
    total = math.fsum(weights := [exp(logit - peak) for logit in logits])
    return [weight / total for weight in weights]
