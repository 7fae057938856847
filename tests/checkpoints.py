"""Checkpoints for tests: one small real model, and tiny random ones that transformers writes."""

import shutil
from pathlib import Path
from typing import Any

from baton.models.hub import find_folder

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_TINY_LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_tiny_llama(
    folder: Path | str,
    *,
    seed: int = 0,
    dtype: str = "bfloat16",
    tied: bool = True,
    sharded: bool = False,
    **config_overrides: Any,
) -> Path:
    """Write a random Llama with the real model's tokenizer, so that it can be served."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = Path(folder)
    model = LlamaForCausalLM(LlamaConfig(**{**_TINY_LLAMA, "tie_word_embeddings": tied, **config_overrides}))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # With the usual initialisation the layers add almost nothing, and a wrong one would go unnoticed.
        for name, parameter in model.named_parameters():
            if parameter.dim() == 2:
                parameter.normal_(0, 1.5 / parameter.shape[1] ** 0.5, generator=generator)
            else:
                parameter.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    real_folder = find_folder(REAL_MODEL)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(real_folder / name, folder / name)
    return folder
