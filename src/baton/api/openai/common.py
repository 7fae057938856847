"""What OpenAI's chat and completion routes have in common."""

import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.api.call import Call, Prompt, TokenLimit
from baton.api.constraints import Form, requested_form
from baton.api.envelope import Replica
from baton.api.params import GenerationParams, Name, Priority, TokenCount, Unsupported
from baton.api.reply import Json, Reply
from baton.core.request import Namespace
from baton.engine.choice import Choice
from baton.errors import RequestError


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    body: dict[str, Any] | None = msgspec.field(default=None, name="schema")


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAIBody(GenerationParams, kw_only=True):
    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    rid: Name | None = None
    priority: Priority | None = None
    cache_salt: Name | None = None
    extra_key: Name | None = None
    lora_path: Unsupported = None
    return_hidden_states: Unsupported = None
    session_params: Unsupported = None
    custom_logit_processor: Unsupported = None
    data_parallel_rank: Replica | None = None  # read from the `Envelope`, as its newer name is

    def form(self) -> Form | None:
        match self.response_format:
            case ResponseFormat("json_object"):
                return requested_form(self, {"type": "object"})
            case ResponseFormat("json_schema", None):
                raise RequestError("response_format.json_schema is required", field="response_format.json_schema")
            case ResponseFormat("json_schema", NamedSchema(schema)):
                return requested_form(self, {"type": "object"} if schema is None else schema)
        return requested_form(self)

    def as_prompt(self, call: Call, tokens: list[int], field: str, default_limit: int | None, **options: Any) -> Prompt:
        limit_field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit = TokenLimit(limit_field, getattr(self, limit_field), default_limit, "min_tokens", self.min_tokens or 0)
        options |= {"namespace": Namespace(self.cache_salt or "", self.extra_key or ""), "priority": self.priority or 0}
        return Prompt(tokens, field, self, limit, self.rid or call.id, **options)


def check_model(name: str | None, call: Call) -> None:
    served_name = call.model.config.model_name
    if name is not None and name != served_name:
        message = f"the model {name[:200]!r} is not served here; ask for {served_name!r}"
        raise RequestError(message, field="model", status=404)


class OpenAIReply(Reply):
    """The frame around a route's choices."""

    def __init__(self, body: OpenAIBody, call: Call, choices: list[Choice], kind: str) -> None:
        super().__init__(choices, stream=bool(body.stream))
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": body.rid or call.id,
            "object": kind,
            "created": call.envelope.relay_created or int(time.time()),
            "model": call.model.config.model_name,
        }

    def closing_events(self) -> list[Json]:
        return [self._whole([])] if self._options.include_usage else []

    def _chunk(self, choice: Json) -> Json:
        return {
            **self._head,
            "choices": [choice],
            "usage": self._usage() if self._options.continuous_usage_stats else None,
        }

    def _whole(self, choices: list[Json]) -> Json:
        return {**self._head, "choices": choices, "usage": self._usage()}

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
