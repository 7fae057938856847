"""The architectures that Baton runs, under their names in config.json."""

from collections.abc import Callable
from typing import NamedTuple

from baton.errors import SetupError
from baton.models.config import Config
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
    model_type: str  # identifies it in a config that names no architecture
    build: Callable[[Config], Decoder]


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


def find_architecture(config: Config) -> Architecture:
    names = config.values.get("architectures")
    name = str(names[0] if isinstance(names, list) else names) if names else None
    model_type = config.unnoted.text("model_type", "unknown")
    for architecture in ARCHITECTURES:
        if architecture.name == name or (name is None and architecture.model_type == model_type):
            return architecture
    raise SetupError(
        f"{config.source} has the architecture {name or model_type!r}, which Baton does not support. "
        f"Choose a model with one of these: {', '.join(each.name for each in ARCHITECTURES)}."
    )
