"""What OpenAI's chat and completion routes have in common."""

import time

from msgspec import Struct

from baton.api.call import Call
from baton.api.params import GenerationParams, Name, TokenCount
from baton.api.reply import Json
from baton.engine.choice import Choice
from baton.errors import RequestError


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAIBody(GenerationParams, kw_only=True):
    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    rid: Name | None = None

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is not None:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens


def check_model(name: str | None, call: Call) -> None:
    served_name = call.model.config.model_name
    if name is not None and name != served_name:
        message = f"the model {name[:200]!r} is not served here; the one that is, is {served_name!r}"
        raise RequestError(message, field="model", status=404)


class OpenAIReply:
    """The frame around a route's choices."""

    def __init__(self, body: OpenAIBody, call: Call, choices: list[Choice], id_prefix: str, kind: str) -> None:
        self.choices = choices
        self.stream = bool(body.stream)
        self._include_usage = self.stream and bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": body.rid or f"{id_prefix}-{call.id}",
            "object": kind,
            "created": int(time.time()),
            "model": call.model.config.model_name,
        }

    def closing_events(self) -> list[Json]:
        return [self._whole([])] if self._include_usage else []

    def _chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice], "usage": None}

    def _whole(self, choices: list[Json]) -> Json:
        first_samples = [choice for choice in self.choices if choice.request.choice == 0]
        prompt_tokens = sum(len(choice.request.prompt) for choice in first_samples)
        completion_tokens = sum(len(choice.tokens) for choice in self.choices)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.prompt.cached_tokens for choice in first_samples)},
        }
        return {**self._head, "choices": choices, "usage": usage}
