"""`/generate`: the reply. Each event of a stream repeats the whole answer so far."""

import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from baton.api.call import CallContext
from baton.api.lazy_json import GrowingList, LazyList
from baton.api.reply import Json, Reply
from baton.core.request import ABORTED
from baton.core.step import LogprobOptions, Logprobs
from baton.engine.choice import Choice
from baton.http.sessions import Continuation, Turn

Triple = tuple[float | None, int, str | None]
Scored = tuple[int, Logprobs | None]


@dataclass(frozen=True)
class PromptView:
    """The optional fields that the reply includes for one prompt's choices."""

    id: str
    options: LogprobOptions | None
    with_logprobs: bool
    logprob_start: int | None  # the first prompt position shown, which is shown without a score
    with_token_text: bool
    with_prompt_ids: bool

    @property
    def with_hidden_states(self) -> bool:
        return self.options is not None and self.options.hidden_state

    @property
    def score_from(self) -> int | None:
        return 1 if self.with_hidden_states else None if self.logprob_start is None else self.logprob_start + 1

    def scored_prompt(self, choice: Choice, first: int = 0) -> Iterator[Scored]:
        """`first` counts from the first position shown."""
        if self.logprob_start is None or self.score_from is None or (choice.finish == "abort" and not choice.tokens):
            return iter(())
        start = self.logprob_start + first
        scores = choice.prompt.logprobs[start + (not first) - self.score_from :]
        return zip(choice.request.prompt[start:], scores if first else chain([None], scores), strict=True)


class GenerateReply(Reply):
    def __init__(
        self, call: CallContext, choices: list[Choice], views: list[PromptView], *, stream: bool, is_list: bool
    ) -> None:
        super().__init__(choices, stream=stream)
        self.views = views
        self.prefill_only = call.prefill_only
        self.session: Continuation | None = None
        self.is_turn = False  # the request continues a session, kept here or at the router
        self._model = call.model
        self._is_list = is_list
        self._started = time.monotonic()
        self._latencies_s: dict[int, float] = {}
        self._repeated: dict[int, dict[str, LazyList]] = {}  # by choice, the lists that a stream's events repeat

    def finished(self, choice: Choice) -> None:
        self._latencies_s[choice.index] = time.monotonic() - self._started
        if self.is_turn and choice.finish != "abort":
            self.turn = Turn(self.views[0].id, list(choice.request.prompt), choice.tokens)
            if self.session:
                self.session.record(self.turn)

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        answer = self._answer(choice)
        return [{**answer, "index": choice.index} if self._is_list else answer]

    def lazy_whole(self) -> Json | LazyList:
        return self._for_each_choice(self._answer) if self._is_list else self._answer(self.choices[0])

    def _answer(self, choice: Choice) -> Json:
        view = self.views[choice.index]
        meta_info: Json = {
            "id": view.id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.prompt.cached_tokens,
            "transferred_tokens": choice.prompt.transferred_tokens,
            "num_retractions": choice.retractions,
            "weight_version": choice.weight_version,
        }
        answer = {"text": choice.text, "output_ids": choice.tokens, "meta_info": meta_info}
        if view.with_logprobs:
            meta_info |= self._logprobs(choice, view)
        if view.with_prompt_ids:
            answer |= self._list(choice, "prompt_token_ids", lambda first: choice.request.prompt[first:], 1)
        if choice.finish:
            self._repeated.pop(choice.index, None)
            meta_info["e2e_latency"] = self._latencies_s[choice.index]
            meta_info |= _speculation(choice)
            if view.with_hidden_states and not self.prefill_only:
                meta_info["hidden_states"] = _hidden_states(choice, self._model.checkpoint.hidden_size)
        return answer

    def _list(
        self, choice: Choice, name: str, items_from: Callable[[int], Iterable[Any]], values_per_item: int
    ) -> Json:
        if not self.stream:
            return {name: LazyList(items_from(0), values_per_item)}
        repeated = self._repeated.setdefault(choice.index, {})
        if name not in repeated:
            repeated[name] = GrowingList(items_from, values_per_item)
        return {name: repeated[name]}

    def _logprobs(self, choice: Choice, view: PromptView) -> Json:
        # SGLang's routers put prefill's scores in front of decode's, and decode has them all already.
        of_prompt = (lambda first: ()) if self.prefill_only else partial(view.scored_prompt, choice)
        fields = self._side(choice, view, "input", of_prompt) | self._side(choice, view, "output", choice.scored_tokens)
        if choice.logprobs and not choice.tokens and view.options and view.options.token_ids:
            # With no new token asked for, the listed tokens' next-token logprobs are the whole answer.
            fields["output_token_ids_logprobs"] = [self._listed(view, choice.logprobs[0])]
        return fields

    def _side(
        self, choice: Choice, view: PromptView, side: str, scored_from: Callable[[int], Iterable[Scored]]
    ) -> Json:
        def chosen(first: int) -> Iterator[Triple]:
            return (self._triple(view, token, score.chosen if score else None) for token, score in scored_from(first))

        def top(first: int) -> Iterator[list[Triple] | None]:
            return (self._top(view, score) if score else None for _, score in scored_from(first))

        def listed(first: int) -> Iterator[list[Triple] | None]:
            return (self._listed(view, score) if score else None for _, score in scored_from(first))

        assert view.options is not None
        fields = self._list(choice, f"{side}_token_logprobs", chosen, 1)
        if view.options.top:
            fields |= self._list(choice, f"{side}_top_logprobs", top, view.options.top)
        if view.options.token_ids:
            fields |= self._list(choice, f"{side}_token_ids_logprobs", listed, len(view.options.token_ids))
        return fields

    def _top(self, view: PromptView, score: Logprobs) -> list[Triple]:
        return [self._triple(view, *entry) for entry in score.top]

    def _listed(self, view: PromptView, score: Logprobs) -> list[Triple]:
        assert view.options is not None
        return [self._triple(view, *entry) for entry in zip(view.options.token_ids, score.requested, strict=True)]

    def _triple(self, view: PromptView, token: int, logprob: float | None) -> Triple:
        return logprob, token, self._model.tokenizer.token_text(token) if view.with_token_text else None


def _hidden_states(choice: Choice, width: int) -> LazyList:
    """As SGLang gives them: first a row for each prompt token, then a row for each token after the first."""
    scores, prompt_length = (*choice.prompt.logprobs, *choice.logprobs), len(choice.request.prompt)
    of_prompt, of_output = (
        (array("f", score.hidden_state).tolist() for score in part)
        for part in (scores[:prompt_length], scores[prompt_length:])
    )
    return LazyList(chain([LazyList(of_prompt, width)], of_output), width)


def _finish_reason(choice: Choice) -> Json | None:
    match choice.finish:
        case "stop":
            return {"type": "stop", "matched": choice.matched}
        case "length":
            return {"type": "length", "length": len(choice.tokens)}
        case "abort":
            return {"type": "abort", "message": "the request was aborted", "status_code": ABORTED, "err_type": None}
    return None


def _speculation(choice: Choice) -> Json:
    if not (drafts := choice.drafts).steps:
        return {}
    return {
        "spec_verify_ct": drafts.steps,
        "spec_draft_token_num": drafts.drafted_tokens,
        "spec_accept_token_num": drafts.accepted_tokens,
        "spec_accept_rate": drafts.accepted_tokens / drafts.drafted_tokens,
        "spec_accept_length": 1 + drafts.accepted_tokens / drafts.steps,
    }
