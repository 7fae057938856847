"""PEFT's adapter_config.json: which modules an adapter changes, and at what rank and scale."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError

MAX_RANK = 512
_MAX_FILE_BYTES = 2**22

Rank = Annotated[int, Meta(ge=1, le=MAX_RANK)]

# Whatever these hold, a trained adapter computes the same. PEFT itself sets fan_in_fan_out by the kind of module.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),  # for init_lora_weights
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The others, such as PiSSA, take the adapter's first values out of the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_OFF: tuple[object, ...] = (None, False, [], {})


class AdapterConfig(Struct, frozen=True):
    """Modules are named as in the model on which the adapter was trained."""

    target_modules: list[str] | str
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False

    def targets(self, module: str) -> bool:
        if _is_among(module, self.exclude_modules):
            return False
        if self.target_modules == "all-linear":
            return module != "lm_head"
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return _is_among(module, self.target_modules)
        return _is_among(module, self.target_modules) and self._is_in_chosen_layer(module)

    def rank(self, module: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if _ends_with(module, key)), self.r)

    def scale(self, module: str) -> float:
        alpha = next((alpha for key, alpha in self.alpha_pattern.items() if _ends_with(module, key)), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self.layers_to_transform
        if not (layers := [chosen] if isinstance(chosen, int) else chosen):
            return True
        for pattern in _listed(self.layers_pattern) or [r"[^.]*"]:
            if found := re.search(rf"(?:^|\.)(?:{pattern})\.(?P<layer>\d+)\.", module):
                return int(found["layer"]) in layers
        return False


def read_adapter_config(path: Path) -> AdapterConfig:
    values = _read_object(path)
    for name, value in values.items():
        if name in _WITHOUT_EFFECT or name in AdapterConfig.__struct_fields__:
            continue
        if value not in _CHOICES.get(name, _OFF):  # so an option that PEFT gains is refused once it is used
            raise SetupError(
                f"{path} has {name:.80} {value!r:.80}, which Baton does not support. "
                "Use a plain LoRA adapter, or merge this one into its model."
            )
    try:
        config = msgspec.convert({name: value for name, value in values.items() if value is not None}, AdapterConfig)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not valid ({error}). Save the adapter again with PEFT.") from None
    _check_patterns(config, path)
    return config


def _read_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SetupError(f"{path} is over the limit of {_MAX_FILE_BYTES} bytes. Save the adapter again with PEFT.")
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not a JSON object ({error}). Save the adapter again with PEFT.") from error


def _check_patterns(config: AdapterConfig, path: Path) -> None:
    patterns = {
        "target_modules": [config.target_modules] if isinstance(config.target_modules, str) else [],
        "exclude_modules": [config.exclude_modules] if isinstance(config.exclude_modules, str) else [],
        "layers_pattern": [f"(?:{each})(?P<layer>)" for each in _listed(config.layers_pattern)],
        "rank_pattern": [f"({each})" for each in config.rank_pattern],
        "alpha_pattern": [f"({each})" for each in config.alpha_pattern],
    }
    for name, listed in patterns.items():
        try:
            for pattern in listed:
                re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise SetupError(f"In {path}, {name} is not a valid regular expression ({error}). Correct it.") from None


def _listed(given: list[str] | str) -> list[str]:
    return [given] if given and isinstance(given, str) else list(given)


def _is_among(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)


def _ends_with(module: str, pattern: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None
