"""PEFT's adapter_config.json: which modules an adapter changes, and at what rank and scale."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.checkpoint.patterns import PatternError, first_matches
from baton.errors import SetupError

logger = logging.getLogger(__name__)

MAX_RANK = 512
_MAX_FILE_BYTES = 2**22

Rank = Annotated[int, Meta(ge=1, le=MAX_RANK)]

# These options do not affect inference. PEFT sets fan_in_fan_out itself, from the module's type.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("bias", "modules_to_save"),  # the tensors that these add must equal the model's
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),  # for init_lora_weights
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    # Other initializations, such as PiSSA, also modify the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MUST_BE_OFF = {
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "trainable_token_indices", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters"),
    *("arrow_config", "kasa_config", "megatron_config", "monteclora_config", "velora_config"),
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
    ensure_weight_tying: bool = False


class ModuleSettings:
    """Each module's target status, rank and scale. The config's regexes are matched once, under a time limit."""

    def __init__(self, config: AdapterConfig, path: Path, modules: Sequence[str]) -> None:
        self._config = config
        choices = {"target_modules": config.target_modules, "exclude_modules": config.exclude_modules}
        self._listed = {option: set(given) for option, given in choices.items() if isinstance(given, list)}
        layers = config.layers_to_transform
        self._layers = {layers} if isinstance(layers, int) else set(layers)
        self._ranks, self._alphas = list(config.rank_pattern.values()), list(config.alpha_pattern.values())
        containers = _as_list(config.layers_pattern) or ([r"[^.]*"] if self._layers else [])
        patterns = {
            **{option: [given] if isinstance(given, str) else [] for option, given in choices.items()},
            "layers_pattern": [rf"(?:.*?\.)??(?:{each})\.(?P<layer>\d+)\..*" for each in containers],
            "rank_pattern": [rf"(.*\.)?({each})" for each in config.rank_pattern],
            "alpha_pattern": [rf"(.*\.)?({each})" for each in config.alpha_pattern],
        }
        try:
            self._matches = first_matches(patterns, modules)
        except PatternError as error:
            raise SetupError(f"In {path}, {error}. Correct it, or list the modules by name.") from None

    def targets(self, module: str) -> bool:
        if self._is_among(module, "exclude_modules"):
            return False
        if self._config.target_modules == "all-linear":
            return module != "lm_head"
        if "target_modules" not in self._listed or module in self._listed["target_modules"]:
            return self._is_among(module, "target_modules")
        return self._is_among(module, "target_modules") and self._is_in_chosen_layer(module)

    def rank(self, module: str) -> int:
        found = self._matches["rank_pattern"].get(module)
        return self._ranks[found.pattern_index] if found else self._config.r

    def scale(self, module: str) -> float:
        found = self._matches["alpha_pattern"].get(module)
        alpha = self._alphas[found.pattern_index] if found else self._config.lora_alpha
        return alpha / (math.sqrt(self.rank(module)) if self._config.use_rslora else self.rank(module))

    def _is_among(self, module: str, option: str) -> bool:
        if option not in self._listed:
            return module in self._matches[option]
        parts = module.split(".")
        return any(".".join(parts[first:]) in self._listed[option] for first in range(len(parts)))

    def _is_in_chosen_layer(self, module: str) -> bool:
        found = self._matches["layers_pattern"].get(module)
        return not self._layers or bool(found and found.layer and int(found.layer) in self._layers)


def read_adapter_config(path: Path) -> AdapterConfig:
    values = _read_object(path)
    for name, value in values.items():
        if name in _WITHOUT_EFFECT or name in AdapterConfig.__struct_fields__:
            continue
        if name not in _CHOICES and name not in _MUST_BE_OFF:
            if value not in _OFF:  # trainers add keys of their own, which PEFT passes over too
                logger.warning("%s has the key %.80r, which Baton does not know and passes over", path, name)
        elif value not in _CHOICES.get(name, _OFF):
            raise SetupError(
                f"{path} has {name:.80} {value!r:.80}, which Baton does not support. "
                "Use a plain LoRA adapter, or merge this one into its model."
            )
    try:
        return msgspec.convert({name: value for name, value in values.items() if value is not None}, AdapterConfig)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not valid ({error}). Save the adapter again with PEFT.") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SetupError(f"{path} is over the limit of {_MAX_FILE_BYTES} bytes. Save the adapter again with PEFT.")
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not a JSON object ({error}). Save the adapter again with PEFT.") from error


def _as_list(given: list[str] | str) -> list[str]:
    return [given] if given and isinstance(given, str) else list(given)
