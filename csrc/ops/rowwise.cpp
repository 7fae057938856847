// Ops that take one row at a time.
#include <algorithm>

#include "elementary.h"
#include "experts.h"
#include "ops.h"

namespace baton {

OpPointer make_embed(OpContext& context, Matrix table, float scale, int first_token, int token_count, bool takes_given,
                     Tensor output) {
    require(output.width == table.depth && output.per_token(), "embed: the shapes do not agree");
    require(first_token >= 0 && token_count <= table.panels * table.panel_columns(),
            "embed: the table is smaller than its part of the vocabulary");
    if (takes_given) context.limits.embedding_width = table.depth;
    return for_each_row(output, [=, &kernels = context.kernels](const Batch& batch, int row) {
        float* values = output.row(row);
        const bool is_given = takes_given && size_t(row) < batch.embeddings.size() && !batch.embeddings[row].empty();
        const int index = batch.tokens[row] - first_token;
        if (is_given ? first_token > 0 : index < 0 || index >= token_count) {
            std::fill_n(values, output.width, 0.0f);
        } else if (is_given) {
            std::copy_n(batch.embeddings[row].data(), output.width, values);
        } else {
            table.read_column(kernels, index, values);
            for (int i = 0; i < output.width; i++) values[i] *= scale;
        }
    });
}

OpPointer make_given_embeddings(OpContext&, int first_column, Tensor output) {
    require(first_column >= 0 && output.per_token(), "given_embeddings: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, size_t row) {
        if (row < batch.embeddings.size() && batch.embeddings[row].size() >= size_t(first_column) + output.width) {
            std::copy_n(&batch.embeddings[row][first_column], output.width, output.row(row));
        } else {
            std::fill_n(output.row(row), output.width, 0.0f);
        }
    });
}

OpPointer make_concatenate(OpContext&, Tensor a, Tensor b, Tensor output) {
    require(a.width + b.width == output.width && a.per_token() && b.per_token() && output.per_token(),
            "concatenate: the shapes do not agree");
    return for_each_row(output, [=](const Batch&, int row) {
        std::copy_n(b.row(row), b.width, std::copy_n(a.row(row), a.width, output.row(row)));
    });
}

OpPointer make_embed_positions(OpContext& context, Matrix table, int position_count, Tensor output) {
    require(output.width == table.depth && output.per_token() && position_count <= table.panels * table.panel_columns(),
            "embed_positions: the shapes do not agree");
    context.limits.position_count = std::min(context.limits.position_count, position_count);
    return for_each_row(output, [=, &kernels = context.kernels](const Batch& batch, int row) {
        table.read_column(kernels, batch.positions[row], output.row(row));
    });
}

OpPointer make_embed_token_types(OpContext& context, Matrix table, Tensor output) {
    require(output.width == table.depth && output.per_token(), "embed_token_types: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch& batch, int row) {
        table.read_column(kernels, batch.token_types[row], output.row(row));
    });
}

OpPointer make_rms_norm(OpContext& context, Tensor input, std::vector<float> scale, float epsilon, int group,
                        Tensor output) {
    require(same_shape(input, output) && group > 0 && !scale.empty() && scale.size() % group == 0 &&
                input.width % scale.size() == 0,
            "rms_norm: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        for (int first = 0; first < input.width; first += group) {
            kernels.rms_norm(input.row(row) + first, &scale[first % scale.size()], epsilon, group,
                             output.row(row) + first);
        }
    });
}

OpPointer make_layer_norm(OpContext& context, Tensor input, std::vector<float> scale, std::vector<float> bias,
                          float epsilon, Tensor output) {
    require(same_shape(input, output) && int(scale.size()) == input.width && bias.size() == scale.size(),
            "layer_norm: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        kernels.layer_norm(input.row(row), scale.data(), bias.data(), epsilon, input.width, output.row(row));
    });
}

OpPointer make_add(OpContext&, Tensor a, Tensor b, float scale, Tensor output) {
    require(same_shape(a, output) && same_shape(b, output), "add: the shapes do not agree");
    return for_each_row(output, [=](const Batch&, int row) {
        std::transform(a.row(row), a.row(row) + a.width, b.row(row), output.row(row),
                       [scale](float x, float y) { return x + y * scale; });
    });
}

namespace {

void scale_row(const float* input, float factor, int width, float* output) {
    std::transform(input, input + width, output, [factor](float x) { return x * factor; });
}

}  // namespace

OpPointer make_scale(OpContext&, Tensor input, std::vector<float> factor, Tensor output) {
    require(same_shape(input, output) && factor.size() == 1, "scale: the shapes do not agree");
    return for_each_row(
        output, [=](const Batch&, int row) { scale_row(input.row(row), factor[0], input.width, output.row(row)); });
}

OpPointer make_scale_by_position(OpContext&, Tensor input, double growth, int period, Tensor output) {
    require(same_shape(input, output) && input.per_token() && period > 0, "scale_by_position: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, int row) {
        const float factor = 1 + growth * elementary::log(1 + batch.positions[row] / period);
        scale_row(input.row(row), factor, input.width, output.row(row));
    });
}

OpPointer make_activate(OpContext& context, Tensor input, Activation activation, Tensor output) {
    require(same_shape(input, output), "activate: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        kernels.activate(activation, input.row(row), input.width, output.row(row));
    });
}

OpPointer make_gate(OpContext& context, Tensor input, Tensor gates, Activation activation, Tensor output) {
    require(same_shape(input, output) && same_rows(input, gates) && (gates.width == input.width || gates.width == 1),
            "gate: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        float* values = output.row(row);
        kernels.activate(activation, gates.row(row), gates.width, values);
        std::fill(values + gates.width, values + output.width, float(values[0]));
        std::transform(values, values + output.width, input.row(row), values, std::multiplies());
    });
}

OpPointer make_clamped_swiglu(OpContext& context, Tensor ups, Tensor gates, float alpha, float limit, Tensor output) {
    require(same_shape(ups, output) && same_shape(gates, output), "clamped_swiglu: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        kernels.clamped_swiglu(ups.row(row), gates.row(row), alpha, limit, output.width, output.row(row));
    });
}

OpPointer make_reorder(OpContext& context, Tensor input, std::vector<int> orders, bool is_by_expert, Tensor output) {
    const auto groups = is_by_expert ? context.expert_groups : nullptr;
    require(same_shape(input, output) && (!is_by_expert || (groups && groups->holds_copies(input))) &&
                orders.size() == size_t(input.width) * (groups ? groups->end_own - groups->first_own : 1) &&
                std::ranges::all_of(orders, [&](int column) { return column >= 0 && column < input.width; }),
            "reorder: the shapes do not agree");
    return for_each_row(output, [=](const Batch&, int row) {
        if (groups && !groups->is_own(row)) return;
        const int* order = &orders[groups ? size_t(groups->expert_of(row) - groups->first_own) * input.width : 0];
        for (int i = 0; i < input.width; i++) output.row(row)[i] = input.row(row)[order[i]];
    });
}

OpPointer make_rotary_angles(OpContext&, std::vector<float> frequencies, double scale, std::vector<int> axes,
                             Tensor output) {
    const int pairs = frequencies.size();
    require(output.width == 2 * pairs && output.per_token() && (axes.empty() || int(axes.size()) == pairs) &&
                std::ranges::all_of(axes, [](int axis) { return axis >= 0 && axis < kRotaryAxes; }),
            "rotary_angles: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, int row) {
        for (int i = 0; i < pairs; i++) {
            const int position =
                axes.empty() ? batch.positions[row] : batch.rotary_positions[row * kRotaryAxes + axes[i]];
            // The angle is rounded to float32, as it was in training.
            const auto [cos, sin] = elementary::cos_sin(float(position) * frequencies[i]);
            output.row(row)[i] = cos * scale;
            output.row(row)[pairs + i] = sin * scale;
        }
    });
}

OpPointer make_rotary(OpContext& context, Tensor input, Tensor angles, int head_dim, Tensor output) {
    require(same_shape(input, output) && same_rows(input, angles) && angles.width <= head_dim &&
                input.width % head_dim == 0,
            "rotary: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        kernels.rotate(input.row(row), angles.row(row), angles.width / 2, head_dim, input.width, output.row(row));
    });
}

}  // namespace baton
