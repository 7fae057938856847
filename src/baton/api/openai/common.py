"""What OpenAI's chat and completion routes have in common."""

from msgspec import Struct

from baton.api.body import GenerationBody
from baton.api.call import CallContext, TokenLimit
from baton.api.params import TokenCount
from baton.api.reply import Json, Reply
from baton.engine.choice import Choice


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(GenerationBody, kw_only=True):
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    stream_options: StreamOptions | None = None

    def token_limit(self, default: int | None) -> TokenLimit:
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return TokenLimit(field, getattr(self, field), default)


class OpenAIReply(Reply):
    """The fields around a route's choices: id, model, usage and metadata."""

    def __init__(self, body: OpenAIBody, call: CallContext, choices: list[Choice], kind: str) -> None:
        super().__init__(choices, stream=bool(body.stream))
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": body.rid or call.id,
            "object": kind,
            "created": int(call.routing_fields.entry_time().timestamp()),
            "model": body.model or call.model.config.model_name,
        }

    def closing_events(self) -> list[Json]:
        return [self._whole([])] if self._options.include_usage else []

    def _chunk(self, choice: Json) -> Json:
        return {
            **self._head,
            "choices": [choice],
            "usage": self._usage() if self._options.continuous_usage_stats else None,
            "metadata": self._metadata(),
        }

    def _whole(self, choices: list[Json]) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage(), "metadata": self._metadata()}

    def _usage(self) -> Json:
        first_samples = [choice for choice in self.choices if choice.request.choice == 0]
        prompt_tokens = sum(len(choice.request.prompt) for choice in first_samples)
        completion_tokens = sum(len(choice.tokens) for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.prompt.cached_tokens for choice in first_samples)},
        }
