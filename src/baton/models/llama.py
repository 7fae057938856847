"""Llama 1 to 3, and models that share their architecture, such as SmolLM2."""

from collections.abc import Iterator
from typing import NamedTuple

from baton.backends.ops import Ops, Projection, Tensor, Weight
from baton.layout import AttentionState
from baton.models.config import Config, ConfigValue
from baton.models.rotary import Rotary


class Layer(NamedTuple):
    attention_norm: Weight
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    mlp_norm: Weight
    gate: Projection
    up: Projection
    down: Projection


class Llama:
    def __init__(self, config: Config) -> None:
        self.vocab_size = config.count("vocab_size")
        self.context_length = config.count("max_position_embeddings", 2048)
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        layer_count = config.count("num_hidden_layers")
        hidden = config.count("hidden_size")
        inner = config.count("intermediate_size")
        heads = config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_dim = config.count("head_dim", hidden // heads)
        is_tied = config.flag("tie_word_embeddings", False)
        attention_bias = config.flag("attention_bias", False)
        mlp_bias = config.flag("mlp_bias", False)
        rotary = Rotary.from_config(config)
        if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
            raise config.unsupported("hidden_act", activation, "silu")
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if head_dim % 2:
            raise config.unsupported("head_dim", head_dim, "an even one")

        def layer(prefix: str) -> Layer:
            def projection(name: str, outputs: int, inputs: int, has_bias: bool) -> Projection:
                bias = Weight(f"{prefix}.{name}.bias", (outputs,)) if has_bias else None
                return Projection(Weight(f"{prefix}.{name}.weight", (outputs, inputs)), bias)

            return Layer(
                attention_norm=Weight(f"{prefix}.input_layernorm.weight", (hidden,)),
                query=projection("self_attn.q_proj", heads * head_dim, hidden, attention_bias),
                key=projection("self_attn.k_proj", kv_heads * head_dim, hidden, attention_bias),
                value=projection("self_attn.v_proj", kv_heads * head_dim, hidden, attention_bias),
                output=projection("self_attn.o_proj", hidden, heads * head_dim, attention_bias),
                mlp_norm=Weight(f"{prefix}.post_attention_layernorm.weight", (hidden,)),
                gate=projection("mlp.gate_proj", inner, hidden, mlp_bias),
                up=projection("mlp.up_proj", inner, hidden, mlp_bias),
                down=projection("mlp.down_proj", hidden, inner, mlp_bias),
            )

        self.embedding = Weight("model.embed_tokens.weight", (self.vocab_size, hidden))
        self.layers = [layer(f"model.layers.{index}") for index in range(layer_count)]
        self.final_norm = Weight("model.norm.weight", (hidden,))
        self.head = self.embedding if is_tied else Weight("lm_head.weight", self.embedding.shape)
        self.frequencies = rotary.frequencies(head_dim)
        self.layer_states = (AttentionState(kv_heads, head_dim),) * layer_count
        self.shape: dict[str, ConfigValue] = {
            "vocab_size": self.vocab_size,
            "num_hidden_layers": layer_count,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "rms_norm_eps": self.epsilon,
            "tie_word_embeddings": is_tied,
            "attention_bias": attention_bias,
            "mlp_bias": mlp_bias,
            **rotary.shape,
        }

    def weights(self) -> Iterator[Weight]:
        yield from (self.embedding, self.final_norm, self.head)
        for layer in self.layers:
            for part in layer:
                yield from filter(None, part) if isinstance(part, Projection) else [part]

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        angles = ops.rotary_angles(self.frequencies)
        x, d = ops.embed(self.embedding), 2 * len(self.frequencies)
        for index, layer in enumerate(self.layers):
            qkv = (layer.query, layer.key, layer.value)
            normed = ops.rms_norm(x, layer.attention_norm, self.epsilon)
            q, k, v = ops.split(ops.linear(normed, *qkv), [projection.outputs for projection in qkv])
            attended = ops.attention(ops.rotary(q, angles, d), ops.rotary(k, angles, d), v, index, d**-0.5)
            if layer is self.layers[-1]:
                # All keys and values are stored by now, so other rows have nothing left to give.
                x, attended = ops.readout_rows(x), ops.readout_rows(attended)
            x = ops.linear(attended, layer.output, add=x)
            normed = ops.rms_norm(x, layer.mlp_norm, self.epsilon)
            x = ops.linear(ops.gated_linear(normed, layer.gate, layer.up), layer.down, add=x)
        x = ops.rms_norm(x, self.final_norm, self.epsilon)
        ops.report_hidden_state(x)
        return ops.linear(x, Projection(self.head))
