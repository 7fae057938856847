"""--log-requests: each choice's prompt and answer, as the model saw and wrote them."""

import logging
from collections.abc import Sequence

import msgspec

from baton.engine.choice import Choice
from baton.engine.model import LoadedModel

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # the flag asks for these, whatever --log-level says

_TOKENS_AT_EACH_END = 256


def log_choices(model: LoadedModel, request_id: str, choices: Sequence[Choice]) -> None:
    level = model.config.log_requests_level

    def text_of(tokens: Sequence[int]) -> str:
        is_whole = level == 3 or len(tokens) <= 2 * _TOKENS_AT_EACH_END
        parts = [tokens] if is_whole else [tokens[:_TOKENS_AT_EACH_END], tokens[-_TOKENS_AT_EACH_END:]]
        return " ... ".join(model.tokenizer.decode(list(part)) for part in parts)

    for choice in choices:
        request = choice.request
        fields: dict[str, object] = {"prompt_tokens": len(request.prompt), "output_tokens": len(choice.tokens)}
        if level >= 1:
            fields |= {"sampling": msgspec.to_builtins(request.sampling), "seed": request.seed}
        if level >= 2:
            fields |= {"prompt": text_of(request.prompt), "answer": text_of(choice.tokens)}
        extra = {"fields": {"request_id": request_id, "choice": choice.index, **fields}}
        logger.info("request %s, choice %d: %r", request_id, choice.index, fields, extra=extra)
