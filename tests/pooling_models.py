"""Tiny random encoders and pooling decoders, and their outputs in float32 transformers."""

import json
import shutil

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from baton.checkpoint.hub import find_folder
from tests.checkpoints import FAMILIES, REAL_MODEL, randomize

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_SIZES = {
    "vocab_size": 30_522,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "bert": _SIZES,
    "xlm-roberta": {**_SIZES, "type_vocab_size": 1},
    "modernbert": {
        **_SIZES,
        "local_attention": 24,
        "global_attn_every_n_layers": 2,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0),
    },
    "qwen3": FAMILIES["qwen3"],
}


def write_pooling_model(model_type, folder, *, labels=0, pooling=None, modules=("Normalize",), **changes):
    """A classifier if it has labels. With a pooling, it also has sentence-transformers' files. Returns the model."""
    config = AutoConfig.for_model(
        model_type, **CONFIGS[model_type] | changes | ({"num_labels": labels} if labels else {})
    )
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    randomize(model, seed=0)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_folder(REAL_MODEL if model_type == "qwen3" else MINILM) / name, folder / name)
    if pooling:
        write_modules(
            folder,
            {"Pooling": pooling if isinstance(pooling, dict) else {"pooling_mode": pooling}} | dict.fromkeys(modules),
        )
    return type(model).from_pretrained(folder, dtype=torch.float32)


def write_modules(folder, settings_by_module):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (name, settings) in enumerate(settings_by_module.items(), 1):
        modules.append({"path": f"{number}_{name}", "type": f"sentence_transformers.models.{name}"})
        if settings:
            (folder / f"{number}_{name}").mkdir()
            (folder / f"{number}_{name}/config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(modules))


def reference_output(model, tokens, pooling=None, token_types=None):
    """A classifier's logits, or the pooled hidden states."""
    types = {"token_type_ids": torch.tensor([token_types])} if token_types else {}
    with torch.no_grad():
        output = model(torch.tensor([tokens]), **types)
    if pooling is None:
        return output.logits[0].numpy()
    states = output.last_hidden_state[0]
    return {"cls": states[0], "mean": states.mean(0), "max": states.amax(0), "lasttoken": states[-1]}[pooling].numpy()
