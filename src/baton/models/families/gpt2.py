"""GPT-2: learned position embeddings, LayerNorm, and biases everywhere."""

from baton.layout import AttentionState
from baton.models.blocks.attention import Attention
from baton.models.blocks.layer import FeedForwardSublayer, Layer, MixerSublayer
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.norm import layer_norm
from baton.models.blocks.scope import WeightScope, head_rows
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, output_head
from baton.models.tensor_names import TensorNames
from baton.ops.elementary import power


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
        fused = scope.transposed_projection("attn.c_attn", 3 * hidden, hidden)
        query, key, value = (head_rows(fused, 1, range(part * hidden, (part + 1) * hidden)) for part in range(3))
        output = OutputProjection(scope.transposed_projection("attn.c_proj", hidden, hidden))
        mixer = Attention(AttentionState(heads, hidden // heads), query, key, value, output, scale)
        up, down = (
            scope.transposed_projection("mlp.c_fc", inner, hidden),
            scope.transposed_projection("mlp.c_proj", hidden, inner),
        )
        mlp = MLP(None, up, OutputProjection(down), activation)
        return Layer(
            (MixerSublayer(layer_norm(scope / "ln_1"), mixer), FeedForwardSublayer(layer_norm(scope / "ln_2"), mlp))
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
        names=TensorNames({"transformer.": ""}),  # it was published without the prefix
    )
