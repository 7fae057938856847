"""The supported architectures, and the lookup from config.json. Register a new family here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from baton.errors import SetupError
from baton.models.config import HFConfig
from baton.models.decoder import Decoder
from baton.models.families.bert import bert, roberta
from baton.models.families.deepseek import deepseek_v2, deepseek_v3
from baton.models.families.gemma3 import gemma3, gemma3_without_images
from baton.models.families.gemma4 import (
    gemma4_text,
    gemma4_unified_text,
    gemma4_unified_without_images,
    gemma4_without_images,
)
from baton.models.families.glm4_moe import glm4_moe, glm4_moe_lite
from baton.models.families.gpt2 import gpt2
from baton.models.families.gpt_oss import gpt_oss
from baton.models.families.granite import granite, granite_moe, granite_moe_hybrid
from baton.models.families.idefics3 import idefics3
from baton.models.families.lfm2 import lfm2, lfm2_moe
from baton.models.families.llama import llama
from baton.models.families.mistral import mistral
from baton.models.families.mistral3 import ministral3, mistral3_without_images
from baton.models.families.mixtral import mixtral
from baton.models.families.modernbert import modernbert
from baton.models.families.nemotron_h import nemotron_h
from baton.models.families.phi3 import phi3
from baton.models.families.qwen2 import qwen2
from baton.models.families.qwen3 import qwen3
from baton.models.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text
from baton.models.families.qwen3_moe import qwen3_moe
from baton.models.families.qwen3_next import qwen3_next
from baton.models.families.qwen3_vl import qwen3_vl, qwen3_vl_moe
from baton.models.families.smollm3 import smollm3
from baton.models.pooling import CLASSIFIER_SUFFIX


class Architecture(NamedTuple):
    name: str
    model_type: str  # as in config.json
    build: Callable[[HFConfig], Decoder]
    other_heads: tuple[str, ...] = ()  # the endings of its other class names

    def is_called(self, name: str) -> bool:
        """Ignores case, as early checkpoints say LLaMAForCausalLM, and accepts the base model's name."""
        stem = re.sub("(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$", "", self.name)
        others = (stem + ending for ending in ("Model", "TextModel", *self.other_heads))
        return name.lower() in map(str.lower, (self.name, *others))


_ENCODER_HEADS = ("ForMaskedLM", "ForPreTraining", CLASSIFIER_SUFFIX)
ARCHITECTURES = (
    Architecture("LlamaForCausalLM", "llama", llama),
    Architecture("Qwen2ForCausalLM", "qwen2", qwen2),
    Architecture("Qwen3ForCausalLM", "qwen3", qwen3, (CLASSIFIER_SUFFIX,)),
    Architecture("GPT2LMHeadModel", "gpt2", gpt2),
    Architecture("MistralForCausalLM", "mistral", mistral),
    Architecture("Gemma3ForCausalLM", "gemma3_text", gemma3),
    Architecture("Gemma3ForConditionalGeneration", "gemma3", gemma3_without_images),
    Architecture("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe),
    Architecture("MixtralForCausalLM", "mixtral", mixtral),
    Architecture("DeepseekV2ForCausalLM", "deepseek_v2", deepseek_v2),
    Architecture("DeepseekV3ForCausalLM", "deepseek_v3", deepseek_v3),
    Architecture("Qwen3NextForCausalLM", "qwen3_next", qwen3_next),
    Architecture("Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5_text),
    Architecture("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5),
    Architecture("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen3_5_moe_text),
    Architecture("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen3_5_moe),
    Architecture("Gemma4ForCausalLM", "gemma4_text", gemma4_text),
    Architecture("Gemma4ForConditionalGeneration", "gemma4", gemma4_without_images),
    Architecture("Gemma4UnifiedForCausalLM", "gemma4_unified_text", gemma4_unified_text),
    Architecture("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", gemma4_unified_without_images),
    Architecture("GptOssForCausalLM", "gpt_oss", gpt_oss),
    Architecture("GraniteForCausalLM", "granite", granite),
    Architecture("GraniteMoeForCausalLM", "granitemoe", granite_moe),
    Architecture("GraniteMoeHybridForCausalLM", "granitemoehybrid", granite_moe_hybrid),
    Architecture("NemotronHForCausalLM", "nemotron_h", nemotron_h),
    Architecture("SmolLM3ForCausalLM", "smollm3", smollm3),
    Architecture("Glm4MoeForCausalLM", "glm4_moe", glm4_moe),
    Architecture("Glm4MoeLiteForCausalLM", "glm4_moe_lite", glm4_moe_lite),
    Architecture("Ministral3ForCausalLM", "ministral3", ministral3),
    Architecture("Mistral3ForConditionalGeneration", "mistral3", mistral3_without_images),
    Architecture("Phi3ForCausalLM", "phi3", phi3),
    Architecture("Lfm2ForCausalLM", "lfm2", lfm2),
    Architecture("Lfm2MoeForCausalLM", "lfm2_moe", lfm2_moe),
    Architecture("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3_vl),
    Architecture("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", qwen3_vl_moe),
    Architecture("Idefics3ForConditionalGeneration", "idefics3", idefics3),
    Architecture("SmolVLMForConditionalGeneration", "smolvlm", idefics3),
    Architecture("BertModel", "bert", bert, _ENCODER_HEADS),
    Architecture("RobertaModel", "roberta", roberta, _ENCODER_HEADS),
    Architecture("XLMRobertaModel", "xlm-roberta", roberta, _ENCODER_HEADS),
    Architecture("ModernBertModel", "modernbert", modernbert, _ENCODER_HEADS),
)


def find_architecture(config: HFConfig) -> Architecture:
    """Looks up by model_type, as transformers does, and falls back to the class name in `architectures`."""
    names = config.values.get("architectures")
    name = str(names[0] if isinstance(names, list) else names) if names else None
    model_type = config.unrecorded.text("model_type", "unknown")
    by_type = next((each for each in ARCHITECTURES if each.model_type == model_type), None)
    by_name = next((each for each in ARCHITECTURES if name and each.is_called(name)), None)
    # An unknown class name means another head or custom code, whose outputs Baton would get wrong.
    if (found := by_type or by_name) and (by_name or name is None):
        return found
    raise SetupError(
        f"{config.source} has the architecture {name or model_type!r}, which Baton does not support. "
        f"Choose a model with one of these: {', '.join(each.name for each in ARCHITECTURES)}."
    )
