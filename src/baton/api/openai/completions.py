"""`/v1/completions`."""

from baton.api.call import Call
from baton.api.constraints import compile_form
from baton.api.openai.common import OpenAIBody, OpenAIReply, check_model
from baton.api.params import TokenId, TopCount, Unsupported, split_prompts
from baton.api.reply import Json
from baton.core.step import LogprobOptions, Logprobs
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.text.stream import Detokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: Unsupported = None


async def prepare(body: CompletionBody, call: Call) -> "CompletionReply":
    check_model(body.model, call)
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is not supported; ask for n choices with logprobs, and pick", field="best_of")
    given = split_prompts(body.prompt, "prompt")
    call.check_choice_count([body] * len(given))
    logprobs = None if body.logprobs is None else LogprobOptions(body.logprobs)
    options = {"logprobs": logprobs, "score_from": 1 if body.echo and logprobs else None}
    constraint = await compile_form(body.form(), call.model.grammars)
    prompts = [
        body.as_prompt(call, tokens, "prompt", _DEFAULT_MAX_TOKENS, constraint=constraint, **options)
        for tokens in await call.tokenize(given, "prompt")
    ]
    return CompletionReply(body, call, call.choices(prompts), given)


class CompletionReply(OpenAIReply):
    def __init__(self, body: CompletionBody, call: Call, choices: list[Choice], given: list[str | list[int]]) -> None:
        super().__init__(body, call, choices, "text_completion")
        self._body = body
        self._tokenizer = call.model.tokenizer
        self._given = given
        self._echo = bool(body.echo) and not call.prompt_only
        self._offsets_chars = [0] * len(choices)
        self._decoders = [Detokenizer(self._tokenizer) for _ in choices]

    def events(self, choice: Choice, text: str) -> list[Json]:
        return [self._chunk(self._part(choice, text, choice.first_new_token))]

    def whole(self) -> Json:
        return self._whole([self._part(choice, choice.text, 0) for choice in self.choices])

    def _part(self, choice: Choice, text: str, first_token: int) -> Json:
        echo = self._echo and first_token == 0
        if echo:
            given = self._given[choice.index // (self._body.n or 1)]
            text = (given if isinstance(given, str) else self._tokenizer.decode(given)) + text
        logprobs = None
        if self._body.logprobs is not None:
            prompt = zip(choice.request.prompt, (None, *choice.prompt.logprobs), strict=False) if echo else ()
            logprobs = self._logprobs(choice, [*prompt, *choice.scored_tokens(first_token)])
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish}

    def _logprobs(self, choice: Choice, scored: list[tuple[int, Logprobs | None]]) -> Json:
        tokens, scores = [token for token, _ in scored], [score for _, score in scored]
        texts = [self._tokenizer.token_text(token) for token in tokens]
        offsets_chars = []
        for token in tokens:
            offsets_chars.append(self._offsets_chars[choice.index])
            self._offsets_chars[choice.index] += len(self._decoders[choice.index].push(token))
        return {
            "tokens": texts,
            "text_offset": offsets_chars,
            "token_logprobs": [score.chosen if score else None for score in scores],
            "top_logprobs": [
                self._top(score, text) if score else None for score, text in zip(scores, texts, strict=True)
            ],
        }

    def _top(self, score: Logprobs, chosen_text: str) -> dict[str, float]:
        """As at OpenAI, the chosen token is always there. Of tokens that read alike, the likeliest stays."""
        top: dict[str, float] = {}
        for token, logprob in score.top:
            top.setdefault(self._tokenizer.token_text(token), logprob)
        top.setdefault(chosen_text, score.chosen)
        return top
