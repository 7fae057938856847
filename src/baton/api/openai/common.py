"""What OpenAI's chat and completion routes have in common."""

import time
from typing import Any

from msgspec import Struct

from baton.api.call import CallContext, Prompt, TokenLimit
from baton.api.constraints import GrammarSpec, requested_grammar
from baton.api.params import (
    ConstraintFields,
    GenerationParams,
    Name,
    Priority,
    TokenCount,
    Unsupported,
    refuse_constraints,
)
from baton.api.reply import Json, Reply
from baton.api.routing_fields import Replica
from baton.core.request import Namespace
from baton.engine.choice import Choice
from baton.errors import RequestError


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(GenerationParams, kw_only=True):
    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    rid: Name | None = None
    priority: Priority | None = None
    cache_salt: Name | None = None
    extra_key: Name | None = None
    lora_path: Name | None = None
    return_hidden_states: Unsupported = None
    session_params: Unsupported = None
    custom_logit_processor: Unsupported = None
    data_parallel_rank: Replica | None = None  # declared for the schema; `RoutingFields` reads it
    sampling_params: ConstraintFields | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_constraints(self.sampling_params, "sampling_params.", "at the top of the body")

    def grammar_spec(self) -> GrammarSpec | None:
        return requested_grammar(self)

    def as_prompt(
        self, call: CallContext, tokens: list[int], field: str, default_limit: int | None, **options: Any
    ) -> Prompt:
        limit_field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit = TokenLimit(limit_field, getattr(self, limit_field), default_limit, "min_tokens", self.min_tokens or 0)
        options |= {"namespace": Namespace(self.cache_salt or "", self.extra_key or ""), "priority": self.priority or 0}
        adapter = choose_adapter(self.model, self.lora_path, call)
        return Prompt(tokens, field, self, limit, self.rid or call.id, adapter=adapter, **options)


def check_model(name: str | None, call: CallContext) -> str | None:
    """Returns the adapter that is named, alone or as MODEL:ADAPTER, if one is."""
    served_name = call.model.config.model_name
    if name is None or name == served_name:
        return None
    for adapter in (name, name.removeprefix(f"{served_name}:")):
        if adapter in call.model.adapters:
            return adapter
    message = f"the model {name[:200]!r} is not served here; ask for {served_name!r}"
    raise RequestError(message, field="model", status=404)


def choose_adapter(model: str | None, lora_path: str | None, call: CallContext) -> str | None:
    if (named := check_model(model, call)) and lora_path and named != lora_path:
        raise RequestError("lora_path names another adapter than model does", field="lora_path")
    return named or lora_path


class OpenAIReply(Reply):
    """The fields around a route's choices: id, model, usage and metadata."""

    def __init__(self, body: OpenAIBody, call: CallContext, choices: list[Choice], kind: str) -> None:
        super().__init__(choices, stream=bool(body.stream))
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": body.rid or call.id,
            "object": kind,
            "created": call.routing_fields.relay_created or int(time.time()),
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

    def _metadata(self) -> Json:
        return {"weight_version": self.choices[0].weight_version}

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
