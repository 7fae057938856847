"""GPT-2: learned position embeddings, LayerNorm, and biases everywhere."""

from baton.layout import AttentionState
from baton.models.blocks.attention import Attention
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.norm import layer_norm
from baton.models.blocks.scope import WeightScope, head_rows
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, Layer, output_head
from baton.ops.elementary import power
from baton.ops.protocol import Projection


def gpt2(config: HFConfig) -> Decoder:
    config = config.with_aliases(
        hidden_size="n_embd",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
        max_position_embeddings="n_positions",
    ).with_defaults(
        tie_word_embeddings=True, vocab_size=50_257, hidden_size=768, num_hidden_layers=12, num_attention_heads=12
    )
    config.refuse("add_cross_attention")
    hidden, heads = config.count("hidden_size"), config.divisor("num_attention_heads", "hidden_size")
    inner, context_tokens = config.count("n_inner", 4 * hidden), config.count("max_position_embeddings", 1024)
    activation = read_activation(config, "activation_function", "gelu")

    def make_layer(scope: WeightScope, index: int) -> Layer:
        scale = power(hidden // heads, -0.5) if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= index + 1
        fused = _projection(scope / "attn.c_attn", 3 * hidden, hidden)
        query, key, value = (head_rows(fused, 1, range(part * hidden, (part + 1) * hidden)) for part in range(3))
        output = OutputProjection(_projection(scope / "attn.c_proj", hidden, hidden))
        mixer = Attention(AttentionState(heads, hidden // heads), query, key, value, output, scale)
        up, down = _projection(scope / "mlp.c_fc", inner, hidden), _projection(scope / "mlp.c_proj", hidden, inner)
        return Layer(
            layer_norm(scope / "ln_1"),
            mixer,
            layer_norm(scope / "ln_2"),
            MLP(None, up, OutputProjection(down), activation),
        )

    root = WeightScope(config)
    embedding = root.weight("wte.weight", config.count("vocab_size"), hidden)
    return Decoder(
        embedding,
        tuple(make_layer(root / "h" / index, index) for index in range(config.count("num_hidden_layers"))),
        layer_norm(root / "ln_f"),
        output_head(config, embedding),
        context_tokens,
        positions=root.weight("wpe.weight", context_tokens, hidden, keeps_precision=True),
    )


def _projection(scope: WeightScope, outputs: int, inputs: int) -> Projection:
    return Projection(scope.weight("weight", inputs, outputs).transpose(1, 0), scope.weight("bias", outputs))
