"""The fields that OpenAI's and Anthropic's generating routes share, and the models that they may name."""

from typing import Any

from baton.api.call import CallContext, Prompt, TokenLimit
from baton.api.params import (
    ConstraintFields,
    GenerationParams,
    Name,
    Priority,
    TokenCount,
    Unsupported,
    refuse_constraints,
)
from baton.api.routing_fields import Replica
from baton.core.request import Namespace
from baton.errors import RequestError

_SERVED_MODEL = "default"  # SGLang's examples ask for this name


class GenerationBody(GenerationParams, kw_only=True):
    model: str | None = None
    min_tokens: TokenCount | None = None
    stream: bool | None = None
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

    def token_limit(self, default: int | None) -> TokenLimit:
        raise NotImplementedError

    def as_prompt(
        self, call: CallContext, tokens: list[int], field: str, default_limit: int | None, **options: Any
    ) -> Prompt:
        limit = self.token_limit(default_limit)._replace(least_field="min_tokens", least=self.min_tokens or 0)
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
    if name == _SERVED_MODEL:
        return None
    message = f"the model {name[:200]!r} is not served here; ask for {served_name!r}"
    raise RequestError(message, field="model", status=404)


def choose_adapter(model: str | None, lora_path: str | None, call: CallContext) -> str | None:
    if (named := check_model(model, call)) and lora_path and named != lora_path:
        raise RequestError("lora_path names another adapter than model does", field="lora_path")
    return named or lora_path
