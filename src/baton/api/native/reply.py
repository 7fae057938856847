"""`/generate`: the reply. Each event of a stream repeats the whole answer so far."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from baton.api.call import Call
from baton.api.reply import Json, Reply
from baton.core.request import ABORTED
from baton.core.step import LogprobOptions, Logprobs
from baton.engine.choice import Choice
from baton.sessions import Continuation, Turn

Triple = tuple[float | None, int, str | None]
Scored = tuple[int, Logprobs | None]


@dataclass(frozen=True)
class PromptView:
    """What is shown of one prompt's choices."""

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

    def scored_prompt(self, choice: Choice) -> list[Scored]:
        if self.logprob_start is None or self.score_from is None or choice.finish == "abort":
            return []
        scores = choice.prompt.logprobs[self.logprob_start + 1 - self.score_from :]
        return list(zip(choice.request.prompt[self.logprob_start :], (None, *scores), strict=True))


class GenerateReply(Reply):
    def __init__(
        self, call: Call, choices: list[Choice], views: list[PromptView], *, stream: bool, is_list: bool
    ) -> None:
        super().__init__(choices, stream=stream)
        self.views = views
        self.prompt_only = call.prompt_only
        self.session: Continuation | None = None
        self.is_turn = False  # of a session here or at the router
        self._model = call.model
        self._is_list = is_list
        self._started = time.monotonic()
        self._latencies_s: dict[int, float] = {}
        self._logprob_fields: dict[int, dict[str, list[Any]]] = {}  # grown token by token, as events repeat them

    def finished(self, choice: Choice) -> None:
        self._latencies_s[choice.index] = time.monotonic() - self._started
        if self.is_turn and choice.finish != "abort":
            self.turn = Turn(self.views[0].id, choice.request.prompt, choice.tokens)
            if self.session:
                self.session.record(self.turn)

    def events(self, choice: Choice, text: str) -> list[Json]:
        answer = self._answer(choice)
        return [{**answer, "index": choice.index} if self._is_list else answer]

    def whole(self) -> Json | list[Json]:
        answers = [self._answer(choice) for choice in self.choices]
        return answers if self._is_list else answers[0]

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
        if choice.finish:
            meta_info["e2e_latency"] = self._latencies_s[choice.index]
            if view.with_hidden_states and not self.prompt_only:
                meta_info["hidden_states"] = _hidden_states(choice)
        if view.with_prompt_ids:
            answer["prompt_token_ids"] = choice.request.prompt
        return answer

    def _logprobs(self, choice: Choice, view: PromptView) -> dict[str, list[Any]]:
        if (fields := self._logprob_fields.get(choice.index)) is None:
            fields = self._logprob_fields[choice.index] = {}
            # SGLang's routers put prefill's scores in front of decode's, and decode has them all already.
            self._extend(fields, "input", view, [] if self.prompt_only else view.scored_prompt(choice))
        self._extend(fields, "output", view, choice.scored_tokens(len(fields.get("output_token_logprobs", ()))))
        if choice.logprobs and not choice.tokens and view.options and view.options.token_ids:
            # With no new token asked for, the listed tokens' chances of coming next are the whole answer.
            fields["output_token_ids_logprobs"] = [self._listed(view, choice.logprobs[0])]
        return fields

    def _extend(self, fields: dict[str, list[Any]], side: str, view: PromptView, scored: Sequence[Scored]) -> None:
        assert view.options is not None
        fields.setdefault(f"{side}_token_logprobs", []).extend(
            self._triple(view, token, score.chosen if score else None) for token, score in scored
        )
        if view.options.top:
            fields.setdefault(f"{side}_top_logprobs", []).extend(
                score and [self._triple(view, *entry) for entry in score.top] for _, score in scored
            )
        if view.options.token_ids:
            fields.setdefault(f"{side}_token_ids_logprobs", []).extend(
                score and self._listed(view, score) for _, score in scored
            )

    def _listed(self, view: PromptView, score: Logprobs) -> list[Triple]:
        assert view.options is not None
        return [self._triple(view, *entry) for entry in zip(view.options.token_ids, score.requested, strict=True)]

    def _triple(self, view: PromptView, token: int, logprob: float | None) -> Triple:
        return logprob, token, self._model.tokenizer.token_text(token) if view.with_token_text else None


def _hidden_states(choice: Choice) -> list[Any]:
    """As SGLang gives them: first a row for each prompt token, then a row for each token after the first."""
    rows = [array("f", score.hidden_state).tolist() for score in (*choice.prompt.logprobs, *choice.logprobs)]
    return [rows[: len(choice.request.prompt)], *rows[len(choice.request.prompt) :]]


def _finish_reason(choice: Choice) -> Json | None:
    match choice.finish:
        case "stop":
            return {"type": "stop", "matched": choice.matched}
        case "length":
            return {"type": "length", "length": len(choice.tokens)}
        case "abort":
            return {"type": "abort", "message": "the request was aborted", "status_code": ABORTED, "err_type": None}
    return None
