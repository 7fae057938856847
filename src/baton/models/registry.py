"""The supported architectures, and the lookup from config.json. Register a new family here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from baton.errors import SetupError
from baton.models.config import HFConfig
from baton.models.decoder import Decoder
from baton.models.families.deepseek import deepseek_v2, deepseek_v3
from baton.models.families.gemma3 import gemma3, gemma3_without_images
from baton.models.families.gpt2 import gpt2
from baton.models.families.idefics3 import idefics3
from baton.models.families.llama import llama
from baton.models.families.mistral import mistral
from baton.models.families.mixtral import mixtral
from baton.models.families.qwen2 import qwen2
from baton.models.families.qwen3 import qwen3
from baton.models.families.qwen3_moe import qwen3_moe
from baton.models.families.qwen3_next import qwen3_next


class Architecture(NamedTuple):
    name: str
    model_type: str  # as in config.json
    build: Callable[[HFConfig], Decoder]

    def is_called(self, name: str) -> bool:
        """Ignores case, as early checkpoints say LLaMAForCausalLM, and accepts the base model's name."""
        stem = re.sub("ForCausalLM|ForConditionalGeneration|LMHeadModel", "", self.name)
        return name.lower() in (self.name.lower(), f"{stem}Model".lower(), f"{stem}TextModel".lower())


ARCHITECTURES = (
    Architecture("LlamaForCausalLM", "llama", llama),
    Architecture("Qwen2ForCausalLM", "qwen2", qwen2),
    Architecture("Qwen3ForCausalLM", "qwen3", qwen3),
    Architecture("GPT2LMHeadModel", "gpt2", gpt2),
    Architecture("MistralForCausalLM", "mistral", mistral),
    Architecture("Gemma3ForCausalLM", "gemma3_text", gemma3),
    Architecture("Gemma3ForConditionalGeneration", "gemma3", gemma3_without_images),
    Architecture("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe),
    Architecture("MixtralForCausalLM", "mixtral", mixtral),
    Architecture("DeepseekV2ForCausalLM", "deepseek_v2", deepseek_v2),
    Architecture("DeepseekV3ForCausalLM", "deepseek_v3", deepseek_v3),
    Architecture("Qwen3NextForCausalLM", "qwen3_next", qwen3_next),
    Architecture("Idefics3ForConditionalGeneration", "idefics3", idefics3),
    Architecture("SmolVLMForConditionalGeneration", "smolvlm", idefics3),
)


def find_architecture(config: HFConfig) -> Architecture:
    """Looks up by model_type, as transformers does, and falls back to the class name in `architectures`."""
    names = config.values.get("architectures")
    name = str(names[0] if isinstance(names, list) else names) if names else None
    model_type = config.unrecorded.text("model_type", "unknown")
    by_type = next((each for each in ARCHITECTURES if each.model_type == model_type), None)
    by_name = next((each for each in ARCHITECTURES if name and each.is_called(name)), None)
    # An unknown class name means a classifier or custom code, whose outputs Baton would get wrong.
    if (found := by_type or by_name) and (by_name or name is None):
        return found
    raise SetupError(
        f"{config.source} has the architecture {name or model_type!r}, which Baton does not support. "
        f"Choose a model with one of these: {', '.join(each.name for each in ARCHITECTURES)}."
    )
