"""`/v1/completions`."""

from bisect import bisect_right
from itertools import chain

from baton import limits
from baton.api.body import check_model
from baton.api.call import CallContext
from baton.api.constraints import compile_grammar, requested_grammar
from baton.api.lazy_json import LazyList
from baton.api.openai.common import OpenAIBody, OpenAIReply
from baton.api.openai.echo import EchoedPrompt, echo_of_ids, echo_of_text
from baton.api.params import TokenId, TopCount, split_prompts
from baton.api.reply import Json
from baton.core.step import LogprobOptions, Logprobs
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.runtime.tasks import TimeSlice
from baton.text.fim import find_fim_format

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: str | None = None


async def prepare(body: CompletionBody, call: CallContext) -> "CompletionReply":
    call.check_generation()
    check_model(body.model, call)
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is not supported; ask for n choices with logprobs, and pick", field="best_of")
    given = split_prompts(body.prompt, "prompt")
    call.check_choice_count([body] * len(given))
    logprobs = None if body.logprobs is None else LogprobOptions(body.logprobs)
    options: Json = {"logprobs": logprobs, "score_from": 1 if body.echo and logprobs else None}
    grammar = requested_grammar(body)
    constraint, is_json = await compile_grammar(grammar, call.model.grammars), bool(grammar and grammar.is_json)
    if body.suffix:
        token_lists, options["stop_token_ids"] = await _fill_in_the_middle(body, body.suffix, given, call)
    else:
        token_lists = await call.tokenize(given, "prompt")
    prompts = [
        body.as_prompt(call, tokens, "prompt", _DEFAULT_MAX_TOKENS, constraint=constraint, is_json=is_json, **options)
        for tokens in token_lists
    ]
    choices = await call.choices(prompts)
    echoes = await _echoes(body, call, given) if body.echo and not call.prefill_only else [EchoedPrompt()] * len(given)
    return CompletionReply(body, call, choices, echoes)


async def _fill_in_the_middle(
    body: CompletionBody, suffix: str, given: list[str | list[int]], call: CallContext
) -> tuple[list[list[int]], frozenset[int]]:
    """The prompts, and the tokens that end the middle."""
    tokenizer, prefixes = call.model.tokenizer, [each for each in given if isinstance(each, str)]
    if (fim := find_fim_format(tokenizer)) is None:
        raise RequestError(
            "suffix is not supported by this model, which has no fill-in-the-middle tokens", field="suffix"
        )
    if body.echo or len(prefixes) < len(given):
        raise RequestError("suffix needs a prompt of text, and cannot be combined with echo", field="suffix")
    if sum(map(len, prefixes)) + len(suffix) * len(prefixes) > limits.MAX_TEXT_CHARS:
        raise RequestError(
            f"prompt and suffix are over the limit of {limits.MAX_TEXT_CHARS} characters", field="prompt"
        )
    start, time_slice, prompts = tokenizer.frame(1).pieces[0], TimeSlice(), []
    for prefix in prefixes:
        rendered = fim.prompt(prefix, suffix, call.model.template.control_tokens)
        prompts.append(start + await call.tokenize_rendered(rendered, "prompt"))
        await time_slice.yield_if_spent()
    return prompts, frozenset(token for token in map(tokenizer.token_id, fim.endings) if token is not None)


async def _echoes(body: CompletionBody, call: CallContext, given: list[str | list[int]]) -> list[EchoedPrompt]:
    tokenizer, time_slice, echoes, total_chars = call.model.tokenizer, TimeSlice(), [], 0
    for prompt in given:
        if not isinstance(prompt, str):
            echo = await echo_of_ids(prompt, tokenizer, time_slice)
        else:
            echo = EchoedPrompt(prompt) if body.logprobs is None else await echo_of_text(prompt, tokenizer, time_slice)
        if (total_chars := total_chars + len(echo.text) * (body.n or 1)) > limits.MAX_ECHO_CHARS:
            message = f"echo comes to more than the limit of {limits.MAX_ECHO_CHARS} characters over all choices"
            raise RequestError(message, field="echo")
        echoes.append(echo)
    return echoes


class CompletionReply(OpenAIReply):
    def __init__(
        self, body: CompletionBody, call: CallContext, choices: list[Choice], echoes: list[EchoedPrompt]
    ) -> None:
        super().__init__(body, call, choices, "text_completion")
        self._tokenizer = call.model.tokenizer
        self._echoes = [echo for echo in echoes for _ in range(body.n or 1)]
        self._reported_tokens = [0] * len(choices)

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        return [self._chunk(self._part(choice, text, is_first=choice.outputs == 1))]

    def lazy_whole(self) -> Json:
        choices = self._for_each_choice(lambda choice: self._part(choice, choice.text, is_first=True))
        return {**self._whole([]), "choices": choices}

    def _part(self, choice: Choice, text: str, *, is_first: bool) -> Json:
        echo = self._echoes[choice.index] if is_first else EchoedPrompt()
        logprobs = choice.request.logprobs and self._logprobs(choice, echo, choice.request.logprobs)
        return {"index": choice.index, "text": echo.text + text, "logprobs": logprobs, "finish_reason": choice.finish}

    def _logprobs(self, choice: Choice, echo: EchoedPrompt, options: LogprobOptions) -> Json:
        """Of the echoed prompt, and of the answer's tokens that are not reported yet."""
        # A token within text that is held back must wait, since a stop string may yet cut the text before it.
        first, text_chars = self._reported_tokens[choice.index], choice.text_chars
        end = len(choice.tokens) if choice.finish else bisect_right(choice.offsets_chars, text_chars, first)
        self._reported_tokens[choice.index] = end
        echo_chars, tokens = len(self._echoes[choice.index].text), choice.tokens[first:end]
        offsets_chars = (echo_chars + min(offset, text_chars) for offset in choice.offsets_chars[first:end])
        scores = [*((None, *choice.prompt.logprobs) if echo.offsets_chars else ()), *choice.logprobs[first:end]]
        texts, texts_again = (
            chain(echo.token_texts(choice.request.prompt, self._tokenizer), map(self._tokenizer.token_text, tokens))
            for _ in range(2)
        )
        tops = (score and self._top(score, text) for score, text in zip(scores, texts_again, strict=True))
        return {
            "tokens": LazyList(texts, 1),
            "text_offset": LazyList(chain(echo.offsets_chars, offsets_chars), 1),
            "token_logprobs": LazyList((score and score.chosen for score in scores), 1),
            "top_logprobs": LazyList(tops, options.logprobs_per_token),
        }

    def _top(self, score: Logprobs, chosen_text: str) -> dict[str, float]:
        """As at OpenAI, the chosen token is always there. Of tokens with equal text, the likeliest stays."""
        top: dict[str, float] = {}
        for token, logprob in score.top:
            top.setdefault(self._tokenizer.token_text(token), logprob)
        top.setdefault(chosen_text, score.chosen)
        return top
