"""Checks one API call's prompts and sampling options, and turns them into the engine's choices."""

import asyncio
import dataclasses
import time
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec import Struct

from baton import limits
from baton.api.params import GenerationParams, too_many_token_ids
from baton.api.routing_fields import RoutingFields
from baton.core.request import ImageDigest, Namespace, Request
from baton.core.step import LogprobOptions, Sampling, Tile
from baton.engine.answer_budget import AnswerBudget
from baton.engine.choice import Choice, TextOptions
from baton.engine.model import LoadedModel
from baton.errors import RequestError
from baton.http.sessions import Sessions
from baton.runtime.tasks import TimeSlice
from baton.text.chat.parser import AnswerLayout
from baton.text.control_tokens import RenderedPrompt
from baton.text.grammar import Matcher

_GREEDY_BELOW = 1e-6
_INLINE_TOKENIZER_CHARS = 2048  # shorter texts take less time than a hop to another thread
_INLINE_CHECK_TOKENS = 2**14
_TOKENS_PER_CHAR = 4  # one for each byte
_BATCH_CHARS = 2**18
# Tokenizing takes about 100 bytes for each character, so longer texts are tokenized one at a time.
_HUGE_TEXT_CHARS = 2**20
_HUGE_TEXT_THREAD = ThreadPoolExecutor(1, "baton-huge-texts")

Result = TypeVar("Result")


class TokenLimit(NamedTuple):
    field: str  # its name in this API, for errors
    asked: int | None
    default: int | None = None  # None is as many as fit
    least_field: str = ""  # these two are the API's `min_tokens`
    least: int = 0


class Prompt(Struct, frozen=True):
    tokens: list[int]
    field: str  # its name in this API, for errors
    params: GenerationParams
    limit: TokenLimit
    id: str  # as the client knows it
    logprobs: LogprobOptions | None = None
    score_from: int | None = None
    constraint: Matcher | None = None
    is_json: bool = False  # the constraint makes JSON, so stop strings and the request's stop tokens are ignored
    embeddings: bytes = b""
    namespace: Namespace = Namespace()
    priority: int = 0
    marker_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find
    stop_strings: tuple[str, ...] = ()  # besides the request's
    stop_token_ids: frozenset[int] = frozenset()  # besides the model's and the request's
    adapter: str | None = None  # its name
    tiles: tuple[Tile, ...] = ()
    images: tuple[ImageDigest, ...] = ()
    token_types: Sequence[int] = ()
    prediction: Sequence[int] = ()
    starts_text: bool = False  # these two are as in `TextOptions`
    answer_layout: AnswerLayout | None = None


class OutOfVocabulary(RequestError):
    """A token id that the model does not have."""


class PromptTooLong(RequestError):
    """LiteLLM, LangChain and Claude Code look for these words, and then shorten the conversation."""

    def __init__(self, detail: str, field: str) -> None:
        super().__init__(f"the prompt is too long: {detail}", field=field)


@dataclasses.dataclass(frozen=True)
class CallContext:
    model: LoadedModel
    sessions: Sessions
    id: str
    routing_fields: RoutingFields = dataclasses.field(default_factory=RoutingFields)
    prefill_only: bool = False  # this is the prefill side of a split request
    enforces_limits: bool = True  # those that protect other callers; `baton.Engine` has none
    tenant: bytes = b""
    resources: ExitStack = dataclasses.field(default_factory=ExitStack)  # released when the call ends
    started_s: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def default_seed(self) -> int:
        """`Service.run_call` sets it, unless a router has."""
        return self.routing_fields.relay_seed or 0

    def check_generation(self) -> None:
        if not self.model.generates:
            raise RequestError(f"this model generates no text; {self.routes_hint}", field="model")

    @property
    def routes_hint(self) -> str:
        if (model := self.model.checkpoint.pooling_model) and model.classifier:
            return "it is a classifier or reranker, for /v1/classify, /v1/rerank and /v1/score"
        if self.model.generates:
            return "it is a generative model, which also serves /v1/embeddings, and /v1/score with label_token_ids"
        return "it is an embedding model, for /v1/embeddings, /v1/rerank and /v1/score"

    async def tokenize(
        self,
        prompts: Sequence[str | list[int]],
        field: str,
        *,
        add_special_tokens: bool = True,
        must_fit: bool = True,
        may_be_long: bool = False,
    ) -> list[list[int]]:
        """Prompts that are token ids already pass through."""
        tokenizer, context_length = self.model.tokenizer, self.model.sizes.context_length
        if not prompts:
            raise RequestError(f"{field} is empty", field=field)
        if self.enforces_limits and len(prompts) > limits.MAX_CHOICES:
            raise RequestError(f"{field} is over the limit of {limits.MAX_CHOICES} prompts", field=field)
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        longest_chars = max(map(len, texts), default=0)

        def too_long(message: str, text: str) -> PromptTooLong:
            return PromptTooLong(message + row_note(prompts.index(text), len(prompts)), field)

        if (
            not may_be_long
            and longest_chars > context_length
            and longest_chars > context_length * tokenizer.longest_token_chars
        ):
            message = f"{field} has {longest_chars} characters, far over the context length of {context_length} tokens"
            raise too_long(message, max(texts, key=len))
        if self.enforces_limits and sum(map(len, texts)) > limits.MAX_TEXT_CHARS:
            raise RequestError(f"{field} is over the limit of {limits.MAX_TEXT_CHARS} characters in all", field=field)
        is_long = must_fit and longest_chars > _BATCH_CHARS  # tokenizing all of it may take gigabytes
        if is_long and await asyncio.to_thread(tokenizer.has_more_tokens, [max(texts, key=len)], context_length):
            message = f"{field} has too many tokens for the context length of {context_length} tokens"
            raise too_long(message, max(texts, key=len))
        encode = partial(tokenizer.encode, add_special_tokens=add_special_tokens)
        encoded: list[list[int]] = []
        for batch in _batches(texts):
            encoded += await run_tokenizer(partial(encode, batch), sum(map(len, batch)))
            if must_fit and (longest := max(map(len, encoded[-len(batch) :]))) > context_length:
                message = f"{field} has {longest} tokens, too many for the context length of {context_length} tokens"
                raise too_long(message, texts[list(map(len, encoded)).index(longest)])
        remaining = iter(encoded)
        return [next(remaining) if isinstance(prompt, str) else prompt for prompt in prompts]

    async def tokenize_rendered(self, prompt: RenderedPrompt, field: str, *, must_fit: bool = True) -> list[int]:
        """Only the prompt's trusted text makes control tokens. It gets no special tokens besides its own."""
        [tokens] = await self.tokenize(
            [prompt.text], field, add_special_tokens=False, must_fit=must_fit, may_be_long=not must_fit
        )
        control_tokens = self.model.template.control_tokens
        check = partial(control_tokens.are_all_trusted, prompt, tokens)
        if check() if len(tokens) <= _INLINE_CHECK_TOKENS else await asyncio.to_thread(check):
            return tokens
        return await run_tokenizer(partial(control_tokens.encode, prompt), len(prompt.text))

    async def check_token_count(self, texts: Sequence[str], field: str) -> None:
        """For texts that need not fit the context. Tokenizing too many at once would take gigabytes."""
        may_be_too_many = limits.MAX_TOKEN_IDS // _TOKENS_PER_CHAR < sum(map(len, texts)) <= limits.MAX_TEXT_CHARS
        if may_be_too_many and await asyncio.to_thread(
            self.model.tokenizer.has_more_tokens, texts, limits.MAX_TOKEN_IDS
        ):
            raise too_many_token_ids(field)

    def check_choice_count(self, params_by_prompt: Sequence[GenerationParams]) -> None:
        if self.enforces_limits and sum(params.n or 1 for params in params_by_prompt) > limits.MAX_CHOICES:
            raise RequestError(f"prompts times n is over the limit of {limits.MAX_CHOICES} choices", field="n")

    async def choices(self, prompts: Sequence[Prompt]) -> list[Choice]:
        """One choice for each sample of each prompt, ordered by prompt and then by sample."""
        choices: list[Choice] = []
        time_slice, samplings = TimeSlice(), dict[int, Sampling]()  # prompts often share their params
        if self.enforces_limits:
            _check_prompt_totals(prompts)
        for place, prompt in enumerate(prompts):
            with naming_row(place, len(prompts)):
                params, max_new_tokens = prompt.params, self._max_new_tokens(prompt)
                self._check(prompt)
                adapter, adapter_digest = self._hold_adapter(prompt.adapter)
            if (sampling := samplings.get(id(params))) is None:
                sampling = samplings[id(params)] = self._sampling(params)
            seed = self.default_seed + place if params.seed is None else params.seed
            stop_token_ids = frozenset(() if prompt.is_json else params.stop_token_ids or ())
            if not params.ignore_eos:
                stop_token_ids |= self.model.stop_token_ids | prompt.stop_token_ids
            tokens = array("i", prompt.tokens)  # the core copies an array many times faster than a list
            text_options = self._text_options(prompt)
            for sample in range(params.n or 1):
                await time_slice.yield_if_spent()
                delivered = (self.routing_fields.relay_resume or {}).get(len(choices))
                request = Request(
                    id=f"{prompt.id}/{uuid.uuid4().hex}",  # clients and retrying routers may repeat an id
                    prompt=tokens,
                    max_new_tokens=max_new_tokens,
                    min_new_tokens=prompt.limit.least,
                    sampling=sampling,
                    seed=seed,
                    choice=sample,
                    stop_token_ids=stop_token_ids,
                    logprobs=prompt.logprobs,
                    score_from=prompt.score_from,
                    constraint=prompt.constraint and prompt.constraint.copy(),
                    embeddings=prompt.embeddings,
                    tiles=prompt.tiles,
                    images=prompt.images,
                    token_types=prompt.token_types,
                    adapter=adapter,
                    namespace=prompt.namespace._replace(tenant=self.tenant, adapter_digest=adapter_digest),
                    priority=prompt.priority,
                    slo=self.routing_fields.slo(self.model.config.slo),
                    arrival_s=self.started_s - self.routing_fields.relay_waited_s,
                    prediction=prompt.prediction,
                    earlier_output=self._earlier_output(delivered.tokens if delivered else [], prompt, max_new_tokens),
                )
                choices.append(Choice(len(choices), request, text_options, self.model.tokenizer))
                choices[-1].delivered = delivered
        if self.enforces_limits:
            self._set_budget(choices)
        return choices

    def check_vocabulary(self, tokens: Iterable[int], field: str) -> None:
        vocab_size = self.model.checkpoint.vocab_size
        if (largest := max(tokens, default=0)) >= vocab_size:
            raise OutOfVocabulary(f"{field} names token {largest}, outside the vocabulary of {vocab_size}", field=field)

    def _set_budget(self, choices: Sequence[Choice]) -> None:
        """Refuses answers that are certain to exceed a size limit. Others fail when they reach it."""
        budget, least = (AnswerBudget(self.model.checkpoint.hidden_size) for _ in range(2))
        for choice in choices:
            if options := (request := choice.request).logprobs:
                certain_tokens = request.min_new_tokens if choice.may_end_early else request.max_new_tokens
                if message := least.charge(options, certain_tokens):
                    raise RequestError(message, field="return_hidden_states" if options.hidden_state else "logprobs")
                budget.charge(options, len(request.earlier_output[:-1]))  # the core does not make these again
                choice.budget = budget

    def _hold_adapter(self, name: str | None) -> tuple[int, bytes]:
        """Keeps the adapter loaded until the call ends. Returns its number and its digest."""
        if not name:
            return 0, b""
        if (adapter := self.model.adapters.get(name)) is None:
            message = f"lora_path names {name!r}, which is not loaded; /v1/models lists the adapters"
            raise RequestError(message, field="lora_path")
        self.resources.enter_context(adapter.in_use())
        return adapter.number, adapter.digest

    def _check(self, prompt: Prompt) -> None:
        if prompt.constraint and prompt.limit.least:
            field = prompt.limit.least_field
            raise RequestError(f"{field} cannot be combined with a grammar, which decides where to end", field=field)
        if prompt.priority and (policy := self.model.config.schedule_policy) != "priority":
            raise RequestError(f"priority has no effect under --schedule-policy {policy}", field="priority")
        self.check_vocabulary(prompt.tokens, prompt.field)
        self.check_vocabulary(prompt.params.stop_token_ids or (), "stop_token_ids")
        self.check_vocabulary(prompt.params.logit_bias or (), "logit_bias")
        self.check_vocabulary(prompt.logprobs.token_ids if prompt.logprobs else (), "token_ids_logprob")

    def _max_new_tokens(self, prompt: Prompt) -> int:
        sizes, length = self.model.sizes, len(prompt.tokens)
        limit_field, asked, default, least_field, least = prompt.limit
        if not length:
            raise RequestError(f"{prompt.field} is empty", field=prompt.field)
        context = f"the context length of {sizes.context_length} tokens"
        pool = f"the KV pool of {sizes.pool_tokens} tokens (--max-total-tokens)"
        context_room = sizes.context_length - length
        pool_room = sizes.sequence_tokens - length + 1  # the last token needs no KV
        if context_room < (0 if asked == 0 else 1) or pool_room < 1:
            bound = context if context_room < 1 else pool
            raise PromptTooLong(f"{prompt.field} has {length} tokens, too many for {bound}", prompt.field)
        # An answer that may stop by itself may fit the pool, so it is tried, and cut where the pool ends.
        must_fit_pool = prompt.params.ignore_eos and not self.prefill_only
        if asked is not None and (asked > context_room or (asked > pool_room and must_fit_pool)):
            bound = context if asked > context_room else pool
            message = f"{limit_field} of {asked} and the prompt's {length} tokens are over {bound}"
            would_fit_a_shorter_prompt = context_room < asked < sizes.context_length
            raise (
                PromptTooLong(message, limit_field)
                if would_fit_a_shorter_prompt
                else RequestError(message, field=limit_field)
            )
        wanted = asked if asked is not None else context_room if default is None else max(default, least)
        most = min(wanted, context_room, wanted if self.prefill_only else pool_room)
        if least > most:
            raise RequestError(
                f"{least_field} of {least} is over the {most} tokens that may be made", field=least_field
            )
        return most

    def _earlier_output(self, tokens: list[int], prompt: Prompt, max_new_tokens: int) -> list[int]:
        self.check_vocabulary(tokens, "relay_resume")
        if len(tokens) > min(max_new_tokens, self.model.sizes.sequence_tokens - len(prompt.tokens) + 1):
            raise RequestError("the answer so far is more than this worker can hold", status=503)
        return tokens

    def _text_options(self, prompt: Prompt) -> TextOptions:
        params, tokenizer = prompt.params, self.model.tokenizer
        stops = [*params.stop_strings, *(() if params.ignore_eos else prompt.stop_strings)]
        skipped = frozenset() if params.skip_special_tokens is False else tokenizer.special_token_ids
        return TextOptions(
            () if prompt.is_json else tuple(filter(None, stops)),
            bool(params.no_stop_trim),
            skipped - prompt.marker_tokens if prompt.marker_tokens else skipped,
            prompt.starts_text,
            prompt.answer_layout,
        )

    def _sampling(self, params: GenerationParams) -> Sampling:
        def chosen(name: str, fallback: float) -> float:
            value: float | None = getattr(params, name)
            return self.model.checkpoint.generation_defaults.get(name, fallback) if value is None else value

        temperature, top_p = chosen("temperature", 1.0), chosen("top_p", 1.0)
        return Sampling(
            temperature=0.0 if temperature < _GREEDY_BELOW or not top_p else temperature,
            top_k=int(chosen("top_k", -1)) or -1,
            top_p=top_p or 1.0,
            min_p=chosen("min_p", 0.0),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            logit_bias=tuple((params.logit_bias or {}).items()),
        )


def row_note(index: int, count: int) -> str:
    return f" (at index {index} of the batch)" if count > 1 else ""


@contextmanager
def naming_row(index: int, count: int) -> Iterator[None]:
    """Adds the prompt's place in its batch to an error from the block."""
    try:
        yield
    except RequestError as error:
        error.message += row_note(index, count)
        error.args = (error.message,)
        raise


async def run_tokenizer(work: Callable[[], Result], chars: int) -> Result:
    """Runs `work` inline or on a thread, by the text's length, so that it stalls no other request."""
    if chars <= _INLINE_TOKENIZER_CHARS:
        return work()
    return await asyncio.get_running_loop().run_in_executor(
        _HUGE_TEXT_THREAD if chars > _HUGE_TEXT_CHARS else None, work
    )


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """Groups texts for the tokenizer. Batches are bounded, so that an over-long prompt is refused early."""
    batch: list[str] = []
    chars = 0
    for text in texts:
        batch.append(text)
        if (chars := chars + len(text)) >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _check_prompt_totals(prompts: Sequence[Prompt]) -> None:
    if (count := sum(len(prompt.tokens) * (prompt.params.n or 1) for prompt in prompts)) > limits.MAX_CHOICE_TOKENS:
        message = f"the prompts times n come to {count} tokens, over the limit of {limits.MAX_CHOICE_TOKENS}"
        raise RequestError(message, field="n")
    count = sum(
        (len(prompt.tokens) - prompt.score_from) * prompt.logprobs.logprobs_per_token * (prompt.params.n or 1)
        for prompt in prompts
        if prompt.logprobs and prompt.score_from
    )
    if count > limits.MAX_PROMPT_LOGPROBS:
        message = f"logprobs of the prompts come to {count} values, over the limit of {limits.MAX_PROMPT_LOGPROBS}"
        raise RequestError(message, field="logprobs")
