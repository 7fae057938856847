"""The architectures that Baton runs, under their names in config.json."""

from collections.abc import Callable, Iterable
from typing import Protocol

from baton.backends.ops import Model, Weight
from baton.errors import SetupError
from baton.models.config import Config, ConfigValue
from baton.models.llama import Llama


class Architecture(Model, Protocol):
    @property
    def context_length(self) -> int: ...

    @property
    def shape(self) -> dict[str, ConfigValue]:
        """Every config value that affects the arithmetic."""

    def weights(self) -> Iterable[Weight]:
        """Every tensor that `forward` uses."""


ARCHITECTURES: dict[str, Callable[[Config], Architecture]] = {"LlamaForCausalLM": Llama}
_BY_MODEL_TYPE = {"llama": "LlamaForCausalLM"}  # for a config that names no architecture


def build_model(config: Config) -> tuple[str, Architecture]:
    """The architecture's name and the model, or a refusal that needs no weights to be at hand."""
    model_type = config.text("model_type", "unknown")
    names = config.values.get("architectures") or [_BY_MODEL_TYPE.get(model_type, model_type)]
    name = str(names[0] if isinstance(names, list) else names)
    if name not in ARCHITECTURES:
        raise SetupError(
            f"{config.source} has the architecture {name!r}, which Baton does not support. "
            f"Choose a model with one of these: {', '.join(ARCHITECTURES)}."
        )
    if config.values.get("quantization_config"):
        raise SetupError(
            f"{config.source} has a quantization_config, and Baton reads only unquantized weights. "
            "Use the model's bfloat16, float16 or float32 checkpoint."
        )
    return name, ARCHITECTURES[name](config)
