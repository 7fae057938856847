"""Tokenizes the texts and pairs that are embedded or scored, and truncates them if the request asks."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from baton.api.call import CallContext, naming_row, run_tokenizer
from baton.errors import RequestError
from baton.runtime.tasks import TimeSlice
from baton.text.control_tokens import RenderedPrompt
from baton.text.tokenizer import SpecialFrame

Text = str | list[int]

# Qwen3-Reranker was trained on this prompt.
_RERANKER_FRAME = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
_RERANKER_TASK = "Given a web search query, retrieve relevant passages that answer the query"
_LONG_CHARS = 2**16


class PoolingInput(NamedTuple):
    tokens: list[int]
    token_types: Sequence[int] = ()


async def read_texts(call: CallContext, given: Sequence[Text], field: str, truncate: int | None) -> list[PoolingInput]:
    """Token ids are taken as they are, with no special tokens added."""
    model = call.model.checkpoint.pooling_model
    if model is None and truncate is None:
        return list(map(PoolingInput, await call.tokenize(given, field)))
    if model:
        texts = (model.text_prefix + each if isinstance(each, str) else each for each in given)
        given = [each.lower() if model.lowers_case and isinstance(each, str) else each for each in texts]
    frames = call.model.tokenizer.frame(1), SpecialFrame([[], []])
    inputs = []
    for index, (text, tokens) in enumerate(zip(given, await _tokenize(call, given, field), strict=True)):
        with naming_row(index, len(given)):
            inputs.append(_framed(call, frames[not isinstance(text, str)], [tokens], field, truncate))
    return inputs


async def read_pairs(
    call: CallContext,
    query: Text,
    documents: Sequence[Text],
    field: str,
    truncate: int | None,
    *,
    document_tokens: int | None = None,
    instruct: str | None = None,
) -> list[PoolingInput]:
    """For a cross-encoder, or a decoder that is a reranker. Each document is cut to `document_tokens` first."""
    model, time_slice = call.model.checkpoint.pooling_model, TimeSlice()
    assert model is not None
    if model.is_encoder:
        frame, [first] = call.model.tokenizer.frame(2), await _tokenize(call, [query], "query")
        seconds = await _tokenize(call, documents, field)
    else:
        opening, closing = call.model.tokenizer.encode(_RERANKER_FRAME, add_special_tokens=False)
        if not isinstance(query, str) or not all(isinstance(each, str) for each in documents):
            raise RequestError(f"this model takes query and {field} as text, for its prompt", field=field)
        lead = f"<Instruct>: {instruct or _RERANKER_TASK}\n<Query>: {query}\n<Document>:"
        frame, [first] = SpecialFrame([opening, [], closing]), await _plain_tokens(call, [lead], "query")
        seconds = await _plain_tokens(call, [f" {each}" for each in documents], field)
    pairs = []
    for index, second in enumerate(seconds):
        with naming_row(index, len(seconds)):
            pairs.append(_framed(call, frame, [first, second[:document_tokens]], field, truncate))
        await time_slice.yield_if_spent()
    return pairs


async def _tokenize(call: CallContext, given: Sequence[Text], field: str) -> list[list[int]]:
    """WordPiece drops blanks and unknown words, so no count of characters proves a text too long."""
    given = [await _shortened(call, each) if isinstance(each, str) else each for each in given]
    return await call.tokenize(given, field, add_special_tokens=False, must_fit=False, may_be_long=True)


async def _shortened(call: CallContext, text: str) -> str:
    """What lies beyond the context is refused or cut anyway, and tokenizing it could take gigabytes."""
    if len(text) <= _LONG_CHARS:
        return text
    return await asyncio.to_thread(call.model.tokenizer.leading_text, text, call.model.sizes.context_length)


async def _plain_tokens(call: CallContext, texts: list[str], field: str) -> list[list[int]]:
    """With no control tokens, by which a document could end its turn and answer for the model."""
    texts = [await _shortened(call, text) for text in texts]
    controls, encoded = call.model.template.control_tokens, await _tokenize(call, texts, field)
    for index, prompt in enumerate(RenderedPrompt(text, []) for text in texts):
        if not controls.are_all_trusted(prompt, encoded[index]):
            encoded[index] = await run_tokenizer(partial(controls.encode, prompt), len(prompt.text))
    return encoded


def _framed(
    call: CallContext, frame: SpecialFrame, texts: list[list[int]], field: str, truncate: int | None
) -> PoolingInput:
    context_length, length = call.model.sizes.context_length, frame.length + sum(map(len, texts))
    if truncate is None and length > context_length:
        raise RequestError(
            f"{field} has at least {length} tokens, too many for the context length of {context_length} tokens; "
            "set truncate_prompt_tokens to -1 to cut it",
            field=field,
        )
    most_tokens = context_length if truncate in (None, -1) else truncate or 0
    if not frame.length < most_tokens <= context_length:
        message = (
            f"truncate_prompt_tokens must be -1, or from {frame.length + 1} to the context length of {context_length}"
        )
        raise RequestError(message, field="truncate_prompt_tokens")
    texts = _truncated(texts, most_tokens - frame.length)
    tokens = frame.around(*texts)
    if frame.second_from is None:
        return PoolingInput(tokens)
    first_count = frame.second_from + len(texts[0])
    return PoolingInput(tokens, [0] * first_count + [1] * (len(tokens) - first_count))


def _truncated(texts: list[list[int]], room: int) -> list[list[int]]:
    """The longer of two is cut first, as in transformers."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    return (
        [first[:shorter], second[: room - shorter]]
        if len(first) <= len(second)
        else [first[: room - shorter], second[:shorter]]
    )
