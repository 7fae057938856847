"""`/generate`: the reply. Each event of a stream repeats the whole answer so far."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from baton.api.call import Call
from baton.api.reply import Json
from baton.core.step import Logprobs
from baton.engine.choice import Choice

Triple = tuple[float | None, int, str | None]


class PromptView(NamedTuple):
    """How one choice is shown."""

    id: str
    with_token_text: bool


class GenerateReply:
    def __init__(
        self, call: Call, choices: list[Choice], views: list[PromptView], *, stream: bool, is_list: bool
    ) -> None:
        self.choices = choices
        self.stream = stream
        self._call = call
        self._views = views
        self._is_list = is_list
        self._started = time.monotonic()
        self._logprob_fields: dict[int, dict[str, list[Any]]] = {}  # grown token by token, as events repeat them

    def events(self, choice: Choice, text: str) -> list[Json]:
        answer = self._answer(choice)
        return [{**answer, "index": choice.index} if self._is_list else answer]

    def closing_events(self) -> list[Json]:
        return []

    def whole(self) -> Json | list[Json]:
        answers = [self._answer(choice) for choice in self.choices]
        return answers if self._is_list else answers[0]

    def _answer(self, choice: Choice) -> Json:
        meta_info: Json = {
            "id": self._views[choice.index].id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.prompt.cached_tokens,
            "transferred_tokens": choice.prompt.transferred_tokens,
            "num_retractions": choice.retractions,
        }
        if choice.request.logprobs is not None:
            meta_info |= self._logprobs(choice)
        if choice.finish:
            meta_info["e2e_latency"] = time.monotonic() - self._started
        return {"text": choice.text, "output_ids": choice.tokens, "meta_info": meta_info}

    def _logprobs(self, choice: Choice) -> dict[str, list[Any]]:
        request = choice.request
        if (fields := self._logprob_fields.get(choice.index)) is None:
            fields = self._logprob_fields[choice.index] = {}
            # SGLang's routers put prefill's scores in front of decode's, and decode has them all already.
            if request.score_from is None or self._call.prompt_only:
                self._extend(fields, "input", choice, (), ())
            else:
                scored = request.prompt[request.score_from - 1 :]
                self._extend(fields, "input", choice, scored, (None, *choice.prompt.logprobs))
        done = len(fields.get("output_token_logprobs", ()))
        self._extend(fields, "output", choice, choice.tokens[done:], choice.logprobs[done:])
        return fields

    def _extend(
        self,
        fields: dict[str, list[Any]],
        side: str,
        choice: Choice,
        tokens: Sequence[int],
        scores: Sequence[Logprobs | None],
    ) -> None:
        options, with_text = choice.request.logprobs, self._views[choice.index].with_token_text
        assert options is not None

        def triple(token: int, logprob: float | None) -> Triple:
            return logprob, token, self._call.model.tokenizer.token_text(token) if with_text else None

        fields.setdefault(f"{side}_token_logprobs", []).extend(
            triple(token, score.chosen if score else None) for token, score in zip(tokens, scores, strict=True)
        )
        if options.top:
            fields.setdefault(f"{side}_top_logprobs", []).extend(
                score and [triple(*entry) for entry in score.top] for score in scores
            )
        if options.token_ids:
            fields.setdefault(f"{side}_token_ids_logprobs", []).extend(
                score and list(map(triple, options.token_ids, score.requested)) for score in scores
            )


def _finish_reason(choice: Choice) -> Json | None:
    if choice.finish == "stop":
        return {"type": "stop", "matched": choice.matched}
    return {"type": "length", "length": len(choice.tokens)} if choice.finish else None
