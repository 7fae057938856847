"""`/generate`: reading the request. In a batch, most fields take one value or a list of one for each prompt."""

from array import array
from hashlib import blake2b
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta

from baton import limits
from baton.api.call import CallContext, Prompt, TokenLimit, naming_row, row_note
from baton.api.constraints import compile_grammar, requested_grammar
from baton.api.images import insert_images
from baton.api.params import (
    GenerationParams,
    Name,
    NativeBody,
    Priority,
    TokenCount,
    TokenId,
    TokenList,
    TopCount,
    Unsupported,
    split_prompts,
)
from baton.api.routing_fields import Replica
from baton.api.sglang.reply import GenerateReply, PromptView
from baton.core.request import Namespace
from baton.core.step import LogprobOptions
from baton.errors import RequestError
from baton.http.sessions import SessionParams
from baton.runtime.tasks import TimeSlice

Value = TypeVar("Value")
StartLength = Annotated[int, Meta(ge=-1)]
Float32 = Annotated[float, Meta(ge=-3.4e38, le=3.4e38)]

_DEFAULT_MAX_NEW_TOKENS = 128


class SamplingParams(GenerationParams, kw_only=True):
    max_new_tokens: TokenCount | msgspec.UnsetType | None = msgspec.UNSET  # null is as many as fit
    min_new_tokens: TokenCount | None = None

    def token_limit(self) -> TokenLimit:
        asked, default = (
            (None, _DEFAULT_MAX_NEW_TOKENS) if self.max_new_tokens is msgspec.UNSET else (self.max_new_tokens, None)
        )
        return TokenLimit("max_new_tokens", asked, default, "min_new_tokens", self.min_new_tokens or 0)


class GenerateBody(NativeBody, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    input_embeds: list[list[Float32 | list[Float32]]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: Name | list[Name] | None = None
    stream: bool | None = None
    priority: Priority | None = None
    cache_salt: Name | list[Name] | None = None
    extra_key: Name | list[Name] | None = None
    session_params: SessionParams | None = None
    session_history: list[TokenId] | None = None  # from a router, which keeps the session itself
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: StartLength | list[StartLength] | None = None
    top_logprobs_num: TopCount | list[TopCount] | None = None
    token_ids_logprob: list[TokenId | TokenList | None] | None = None
    return_text_in_logprobs: bool | None = None
    return_hidden_states: bool | list[bool] | None = None
    return_prompt_token_ids: bool | None = None
    lora_path: Name | list[Name | None] | None = None
    custom_logit_processor: Unsupported = None
    image_data: str | list[str | list[str] | None] | None = None
    video_data: Unsupported = None
    audio_data: Unsupported = None
    return_routed_experts: Unsupported = None
    return_entropy: Unsupported = None
    return_bytes: Unsupported = None
    background: Unsupported = None
    data_parallel_rank: Replica | None = None  # declared for the schema; `RoutingFields` reads it


async def prepare(body: GenerateBody, call: CallContext) -> GenerateReply:
    call.check_generation()
    field, given, is_batch = choose_input(
        {"text": body.text, "input_ids": body.input_ids, "input_embeds": body.input_embeds}
    )
    time_slice = TimeSlice()
    session = call.sessions.continuation(body.session_params)
    history = session.history if session else body.session_history
    if field == "input_embeds":
        if call.model.checkpoint.model.per_layer_embedding:
            raise RequestError("this model has embeddings for each layer, so it needs tokens", field="input_embeds")
        if body.return_logprob and body.logprob_start_len not in (None, -1):
            raise RequestError("logprob_start_len needs tokens to score, not input_embeds", field="logprob_start_len")
        all_embeddings = [await _read_embeddings(rows, call, time_slice) for rows in (given if is_batch else [given])]
        inputs: list[str | list[int]] = [[0] * len(rows) for rows in (given if is_batch else [given])]
    else:
        inputs = split_prompts(given, field)
        all_embeddings = [b""] * len(inputs)
    count = len(inputs)
    all_params = [params or SamplingParams() for params in per_prompt(body.sampling_params, count, "sampling_params")]
    call.check_choice_count(all_params)
    is_list = is_batch or any((params.n or 1) > 1 for params in all_params)
    if history is not None and (is_list or field == "input_embeds"):
        raise RequestError("session_params takes one prompt of text or ids, and one sample", field="session_params")

    sources = _image_sources(body.image_data, count, is_batch)
    if any(sources) and (history is not None or field == "input_embeds"):
        other = "input_embeds" if history is None else "session_params, since a session keeps only tokens"
        raise RequestError(f"image_data cannot be combined with {other}", field="image_data")

    all_tokens = await call.tokenize(inputs, field, add_special_tokens=not history)
    multimodal_prompts = await insert_images(call, all_tokens, sources, "image_data")
    all_tokens = [history + multimodal.tokens if history else multimodal.tokens for multimodal in multimodal_prompts]
    views = _views(body, call, all_tokens)
    salts, extra_keys = per_prompt(body.cache_salt, count, "cache_salt"), per_prompt(body.extra_key, count, "extra_key")
    lora_paths = cast(str | list[str] | None, body.lora_path)  # a null entry passes through
    adapters = per_prompt(lora_paths, count, "lora_path")
    distinct_params = {id(params): params for params in all_params}
    grammars, matchers = {}, {}
    for index, (key, params) in enumerate(distinct_params.items()):
        with naming_row(index, len(distinct_params)):
            grammars[key] = requested_grammar(params)
            matchers[key] = await compile_grammar(grammars[key], call.model.grammars)
    prompts = [
        Prompt(
            tokens,
            field,
            params,
            params.token_limit(),
            view.id,
            logprobs=view.options,
            score_from=view.score_from,
            constraint=matchers[id(params)],
            is_json=bool((grammar := grammars[id(params)]) and grammar.is_json),
            embeddings=embeddings,
            namespace=Namespace(salt or "", extra_key or "", embeddings and blake2b(embeddings).digest()),
            priority=body.priority or 0,
            adapter=adapter,
            tiles=multimodal.tiles,
            images=multimodal.images,
        )
        for tokens, params, view, embeddings, salt, extra_key, adapter, multimodal in zip(
            all_tokens, all_params, views, all_embeddings, salts, extra_keys, adapters, multimodal_prompts, strict=True
        )
    ]
    choice_views = [view for view, params in zip(views, all_params, strict=True) for _ in range(params.n or 1)]
    _check_hidden_count(
        call,
        [
            len(tokens) * (params.n or 1)
            for tokens, params, view in zip(all_tokens, all_params, views, strict=True)
            if view.with_hidden_states
        ],
    )
    choices = await call.choices(prompts)
    reply = GenerateReply(call, choices, choice_views, stream=bool(body.stream), is_list=is_list)
    reply.session, reply.is_turn = session, history is not None
    return reply


def choose_input(inputs: dict[str, Any]) -> tuple[str, Any, bool]:
    """The one input field that is given, its value, and whether that is a batch."""
    given = [(field, value) for field, value in inputs.items() if value is not None]
    if len(given) != 1:
        raise RequestError(f"give exactly one of {', '.join(inputs)}", field="text")
    field, value = given[0]
    first = value
    for _ in range({"text": 0, "input_ids": 1, "input_embeds": 2}[field]):
        first = first[0] if isinstance(first, list) and first else None
    return field, value, isinstance(first, list)


def prompt_ids(rid: str | list[str] | None, call: CallContext, count: int) -> list[str]:
    if isinstance(rid, list):
        own_ids: list[str | None] = per_prompt(rid, count, "rid")
        return [own or call.id for own in own_ids]
    return [rid or call.id] if count == 1 else [f"{rid or call.id}_{index}" for index in range(count)]


def per_prompt(value: Value | list[Value] | None, count: int, field: str) -> list[Value | None]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{field} has {len(value)} entries for {count} prompts", field=field)
    return list(value)


def _image_sources(value: str | list[str | list[str] | None] | None, count: int, is_batch: bool) -> list[list[str]]:
    """For each prompt. A list has an entry for each prompt of a batch, or the images of a lone prompt."""
    entries = value if isinstance(value, list) else [value] * count
    lists = [entry if isinstance(entry, list) else [entry] if entry else [] for entry in entries]
    if not any(lists):
        return [[]] * count
    if not is_batch:
        return [[source for entry in lists for source in entry]]
    if len(lists) != count:
        raise RequestError(f"image_data has {len(lists)} entries for {count} prompts", field="image_data")
    return lists


def _views(body: GenerateBody, call: CallContext, prompts: list[list[int]]) -> list[PromptView]:
    count, views = len(prompts), list[PromptView]()
    for tokens, rid, with_logprobs, start, top, listed, with_states in zip(
        prompts,
        prompt_ids(body.rid, call, count),
        per_prompt(body.return_logprob, count, "return_logprob"),
        per_prompt(body.logprob_start_len, count, "logprob_start_len"),
        per_prompt(body.top_logprobs_num, count, "top_logprobs_num"),
        _token_lists(body.token_ids_logprob, count),
        per_prompt(body.return_hidden_states, count, "return_hidden_states"),
        strict=True,
    ):
        if (start or 0) > len(tokens):
            message = f"logprob_start_len of {start} is beyond the prompt's {len(tokens)} tokens"
            raise RequestError(message + row_note(len(views), count), field="logprob_start_len")
        if (top or listed) and not with_logprobs:
            field = "top_logprobs_num" if top else "token_ids_logprob"
            raise RequestError(f"{field} needs return_logprob to be true", field=field)
        views.append(
            PromptView(
                id=rid,
                options=LogprobOptions(top or 0, tuple(listed), bool(with_states))
                if with_logprobs or with_states
                else None,
                with_logprobs=bool(with_logprobs),
                logprob_start=start if with_logprobs and start is not None and 0 <= start < len(tokens) else None,
                with_token_text=bool(body.return_text_in_logprobs),
                with_prompt_ids=bool(body.return_prompt_token_ids),
            )
        )
    return views


def _token_lists(value: list[int | list[int] | None] | None, count: int) -> list[list[int]]:
    """One list of ids for all prompts, or a list for each."""
    if not value:
        return [[]] * count
    tokens = [item for item in value[: limits.MAX_LISTED_TOKENS + 1] if isinstance(item, int)]
    if not tokens and len(value) == count:
        return [item if isinstance(item, list) else [] for item in value]
    if len(tokens) < len(value) or len(tokens) > limits.MAX_LISTED_TOKENS:
        message = f"token_ids_logprob must be at most {limits.MAX_LISTED_TOKENS} ids, or such a list for each prompt"
        raise RequestError(message, field="token_ids_logprob")
    return [tokens] * count


async def _read_embeddings(rows: list[Any], call: CallContext, time_slice: TimeSlice) -> bytes:
    width, matrix = call.model.checkpoint.hidden_size, bytearray()
    message = f"input_embeds must have a row of {width} numbers for each token"
    for row in rows or [None]:
        if not isinstance(row, list) or len(row) != width or list in map(type, row):
            raise RequestError(message, field="input_embeds")
        matrix += array("f", row)
        row.clear()  # or the collector would walk millions of floats, and free them, in one go
        await time_slice.yield_if_spent()
    return bytes(matrix)


def _check_hidden_count(call: CallContext, prompt_lengths: list[int]) -> None:
    if call.enforces_limits and sum(prompt_lengths) * call.model.checkpoint.hidden_size > limits.MAX_HIDDEN_VALUES:
        message = f"return_hidden_states comes to more than the limit of {limits.MAX_HIDDEN_VALUES} values"
        raise RequestError(message, field="return_hidden_states")
