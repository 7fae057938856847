"""Tiny checkpoints with a draft (MTP) head under its published names, and that head in plain PyTorch."""

from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import config_values, randomize, write_tiny

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite")
_QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "norm": "norm"}


class PlainHead(torch.nn.Module):
    """As in DeepSeek-V3's report and in SGLang's `*_nextn.py` and `*_mtp.py`. The layer is transformers' own."""

    def __init__(self, family):
        super().__init__()
        values = config_values(family, vocab_size=8)
        self.is_qwen, self.index = family.startswith("qwen"), values["num_hidden_layers"]
        values["num_hidden_layers"] += 1
        if self.is_qwen:
            values["layer_types"] = ["full_attention"] * (self.index + 1)
        config = AutoConfig.for_model(**values)
        self.longer = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self.enorm, self.hnorm, self.norm = (type(self.longer.model.norm)(64, config.rms_norm_eps) for _ in range(3))
        self.eh_proj = torch.nn.Linear(128, 64, bias=False)
        randomize(self, seed=7)
        for tensor in self.state_dict().values():
            tensor.copy_(tensor.bfloat16())

    def forward(self, embeddings, previous_hidden_states):
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(previous_hidden_states)], dim=-1))[None]
        positions = torch.arange(x.shape[1])[None]
        mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)[None, None]
        is_mrope = hasattr(self.longer.model.rotary_emb, "mrope_section")
        angles = self.longer.model.rotary_emb(x, positions.expand(3, 1, -1) if is_mrope else positions)
        return self.norm(self.longer.model.layers[-1](x, position_embeddings=angles, attention_mask=mask))[0]

    def published_tensors(self):
        prefix = f"model.layers.{self.index}."
        with TemporaryDirectory() as folder:
            self.longer.save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
        layer = "mtp.layers.0." if self.is_qwen else prefix
        tensors = {layer + name.removeprefix(prefix): each for name, each in saved.items() if name.startswith(prefix)}
        for own, qwen in _QWEN_NAMES.items():
            name = f"mtp.{qwen}" if self.is_qwen else prefix + ("shared_head.norm" if own == "norm" else own)
            tensors[f"{name}.weight"] = getattr(self, own).weight
        return {name: each.detach().bfloat16() for name, each in tensors.items()}


def write_with_head(family, folder, **options):
    file = write_tiny(family, folder, **options) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    save_file(tensors | PlainHead(family).published_tensors(), file, {"format": "pt"})
    return file.parent


@torch.no_grad()
def draft_logprobs(family, folder, tokens, drafts):
    """The head's distribution after `tokens`, and then after each of `drafts`, for which it takes its own states."""
    model, head = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), PlainHead(family)
    states, rows = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0], []
    for count in range(len(drafts) + 1):
        own = head(model.model.embed_tokens(torch.tensor([*tokens[1:], *drafts[:count]])), states)[-1:]
        states = torch.cat([states, own])
        rows.append(model.lm_head(own[0]).log_softmax(dim=0))
    return torch.stack(rows).numpy()
