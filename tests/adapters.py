"""Random LoRA adapters that peft writes, and peft's own answers with them."""

from pathlib import Path
from typing import Any


def write_adapter(
    model_folder: Path | str,
    folder: Path | str,
    *,
    rank: int = 4,
    seed: int = 0,
    saves_embeddings: bool | str = False,
    **lora_config: Any,
) -> Path:
    """Unless `target_modules` says otherwise, it changes every projection in the layers that Baton can adapt."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    model = _base_model(model_folder)
    projections = {  # by their whole names, since peft takes "up_proj" to mean the routed experts' too
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(("lm_head", "kv_b_proj"))
    }
    defaults = {
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(projections),
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in projections.values()),
    }
    adapted = get_peft_model(model, LoraConfig(**defaults | lora_config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():  # a new adapter changes nothing
        for name, tensor in adapted.named_parameters():
            if "lora_" in name:
                tensor.normal_(0, 0.4 / tensor.shape[-1] ** 0.5, generator=generator)
                tensor.copy_(tensor.bfloat16())  # like the models' weights, so that no backend has to round it
    adapted.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return Path(folder)


def peft_logprobs(model_folder: Path | str, adapter_folder: Path | str, tokens: list[int]) -> list[float]:
    """Of each token but the first."""
    import torch
    from peft import PeftModel

    model = PeftModel.from_pretrained(_base_model(model_folder), adapter_folder)
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].tolist()


def _base_model(folder: Path | str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
