"""`/generate`: reading the request. In a batch, most fields take one value or a list of one for each prompt."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.api.call import Call, Prompt, TokenLimit
from baton.api.limits import MAX_LISTED_TOKENS
from baton.api.native.reply import GenerateReply, PromptView
from baton.api.params import GenerationParams, Name, TokenCount, TokenId, TokenList, TopCount, split_prompts
from baton.core.step import LogprobOptions
from baton.errors import RequestError

Value = TypeVar("Value")
StartLength = Annotated[int, Meta(ge=-1)]

_DEFAULT_MAX_NEW_TOKENS = 128


class SamplingParams(GenerationParams, kw_only=True):
    max_new_tokens: TokenCount | msgspec.UnsetType | None = msgspec.UNSET  # null is as many as fit
    sampling_seed: int | None = None

    def __post_init__(self) -> None:
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed

    def token_limit(self) -> TokenLimit:
        if self.max_new_tokens is msgspec.UNSET:
            return TokenLimit("max_new_tokens", None, _DEFAULT_MAX_NEW_TOKENS)
        return TokenLimit("max_new_tokens", self.max_new_tokens)


class GenerateBody(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: Name | list[Name] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: StartLength | list[StartLength] | None = None
    top_logprobs_num: TopCount | list[TopCount] | None = None
    token_ids_logprob: list[TokenId | TokenList | None] | None = None
    return_text_in_logprobs: bool | None = None


async def prepare(body: GenerateBody, call: Call) -> GenerateReply:
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give exactly one of text and input_ids", field="text")
    field = "input_ids" if body.text is None else "text"
    given = split_prompts(body.input_ids or [] if body.text is None else body.text, field)
    count = len(given)
    all_params = each(body.sampling_params, count, "sampling_params")
    wants_logprobs = each(body.return_logprob, count, "return_logprob")
    start_lengths = each(body.logprob_start_len, count, "logprob_start_len")
    top_counts = each(body.top_logprobs_num, count, "top_logprobs_num")
    listed_tokens = _token_lists(body.token_ids_logprob, count)
    ids = each(body.rid, count, "rid")

    prompts: list[Prompt] = []
    views: list[PromptView] = []
    for index, tokens in enumerate(await call.tokenize(given, field)):
        params = all_params[index] or SamplingParams()
        logprobs, start = None, start_lengths[index]
        if wants_logprobs[index]:
            logprobs = LogprobOptions(top_counts[index] or 0, tuple(listed_tokens[index]))
        if start is not None and start > len(tokens):
            message = f"logprob_start_len of {start} is beyond the prompt's {len(tokens)} tokens"
            raise RequestError(message, field="logprob_start_len")
        score_from = start + 1 if logprobs and start is not None and 0 <= start < len(tokens) else None
        prompts.append(Prompt(tokens, field, params, params.token_limit(), logprobs, score_from))
        own_id = ids[index] if isinstance(body.rid, list) else f"{body.rid or call.id}{f'_{index}' * (count > 1)}"
        views += [PromptView(own_id or call.id, bool(body.return_text_in_logprobs))] * (params.n or 1)
    is_list = len(views) > 1 or isinstance(body.text, list) or isinstance((body.input_ids or [0])[0], list)
    return GenerateReply(call, call.choices(prompts), views, stream=bool(body.stream), is_list=is_list)


def each(value: Value | list[Value] | None, count: int, field: str) -> list[Value | None]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{field} has {len(value)} entries for {count} prompts", field=field)
    return list(value)


def _token_lists(value: list[int | list[int] | None] | None, count: int) -> list[list[int]]:
    """One list of ids for all prompts, or a list for each."""
    if not value:
        return [[]] * count
    tokens = [item for item in value if isinstance(item, int)]
    if not tokens and len(value) == count:
        return [item if isinstance(item, list) else [] for item in value]
    if len(tokens) < len(value) or len(tokens) > MAX_LISTED_TOKENS:
        message = f"token_ids_logprob must be at most {MAX_LISTED_TOKENS} token ids, or such a list for each prompt"
        raise RequestError(message, field="token_ids_logprob")
    return [tokens] * count
