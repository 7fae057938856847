#include "ops.h"

#include <algorithm>
#include <cmath>

#include "common.h"
#include "sampler.h"

namespace baton {
namespace {

bool same_shape(const Tensor& a, const Tensor& b) { return a.width == b.width && a.per_readout == b.per_readout; }

int quantized_width(int width) { return divide_up(width, kInt8Block) * kInt8InputBlockFloats; }

// Runs `body(batch, row)` for each row of `output`.
template <class Body>
OpPointer for_each_row(Tensor output, Body body) {
    // A smaller tile would take less time than handing it to another core does.
    constexpr int kTileRows = 8;

    struct RowOp : Op {
        RowOp(Tensor output, Body body) : output(output), body(std::move(body)) {}

        int tile_count(const Batch& batch) const override { return divide_up(output.rows(batch), kTileRows); }

        void run_tile(Batch& batch, int tile, Worker) override {
            const int end = std::min(output.rows(batch), (tile + 1) * kTileRows);
            for (int row = tile * kTileRows; row < end; row++) body(batch, row);
        }

        const Tensor output;
        const Body body;
    };
    return std::make_unique<RowOp>(output, std::move(body));
}

// A tile is one panel for one block of rows. Consecutive tiles share their rows and walk the panels in order.
class Linear : public Op {
  public:
    Linear(const Kernels& kernels, Tensor input, Matrix matrix, std::vector<float> bias, bool gated,
           std::optional<Tensor> add, Tensor output)
        : kernels_(kernels),
          input_(input),
          output_(output),
          add_(add),
          matrix_(matrix),
          bias_(std::move(bias)),
          gated_(gated) {
        const int rows_that_fit = kBlockBytes / (sizeof(float) * input.width);
        block_passes_ = std::clamp(rows_that_fit, kMinBlockRows, kMaxBlockRows) / kernels.pass_rows;
    }

    int tile_count(const Batch& batch) const override { return block_count(batch) * matrix_.panels; }

    void run_tile(Batch& batch, int tile, Worker worker) override {
        const int panel = tile % matrix_.panels, block = tile / matrix_.panels;
        const int first_row = block_start(batch, block);
        const int first_column = panel * (gated_ ? matrix_.lanes : matrix_.panel_columns());
        kernels_.linear({
            .input = input_.from(first_row, 0),
            .output = output_.from(first_row, first_column),
            .add = add_ ? add_->from(first_row, first_column) : Rows{},
            .rows = block_start(batch, block + 1) - first_row,
            .depth = matrix_.depth,
            .format = matrix_.format,
            .panel = matrix_.panel(panel),
            .bias = bias_.empty() ? nullptr : &bias_[panel * matrix_.panel_columns()],
            .gated = gated_,
            .ahead = panel_after(batch, tile, worker),
        });
    }

    bool streams_weights() const override { return true; }

    std::span<const char> first_weights(const Batch& batch, Worker worker) const override {
        const int panel = part_start(tile_count(batch), worker.lanes, worker.lane % worker.lanes) % matrix_.panels;
        const size_t bytes = std::min(kWaitingFetchBytes, (matrix_.panels - panel) * matrix_.panel_bytes());
        return {matrix_.panel(panel), bytes};
    }

  private:
    // A block's input should stay in the second-level cache while the panels stream past it.
    static constexpr int kBlockBytes = 600 << 10, kMinBlockRows = 48, kMaxBlockRows = 96;
    static constexpr size_t kWaitingFetchBytes = 256 << 10;

    int pass_count(const Batch& batch) const { return divide_up(input_.rows(batch), kernels_.pass_rows); }
    int block_count(const Batch& batch) const { return divide_up(pass_count(batch), block_passes_); }

    int block_start(const Batch& batch, int block) const {
        const int passes = pass_count(batch);
        return part_start(input_.rows(batch), passes, part_start(passes, block_count(batch), block));
    }

    const void* panel_after(const Batch& batch, int tile, Worker worker) const {
        const int tiles = tile_count(batch);
        const bool stays_in_lane = tile >= part_start(tiles, worker.lanes, worker.lane) &&
                                   tile + 1 < part_start(tiles, worker.lanes, worker.lane + 1);
        if (stays_in_lane || !next_to_stream) return matrix_.panel((tile + 1) % matrix_.panels);
        return next_to_stream->first_weights(batch, worker).data();
    }

    const Kernels& kernels_;
    const Tensor input_, output_;
    const std::optional<Tensor> add_;
    const Matrix matrix_;
    const std::vector<float> bias_;
    const bool gated_;
    int block_passes_;
};

// A tile is one span for one KV head. Consecutive tiles share their head, and so in a prompt their keys.
class SpanOp : public Op {
  public:
    SpanOp(const Kernels& kernels, LayerPages layer) : kernels_(kernels), layer_(layer) {}

    int tile_count(const Batch& batch) const override { return batch.spans.size() * layer_.kv_heads; }

  protected:
    struct Tile {
        int first_row, tokens, first_position, head;
        PagedHead pages;
    };

    Tile tile_at(const Batch& batch, int index) const {
        const Batch::Span& span = batch.spans[index % batch.spans.size()];
        const int head = index / batch.spans.size();
        const PagedHead pages{
            .base = layer_.base + head * layer_.head_bytes(),
            .pages = &batch.pages[span.first_page],
            .page_stride_bytes = layer_.page_stride_bytes,
            .page_size = layer_.page_size,
            .head_dim = layer_.head_dim,
            .is_float16 = layer_.is_float16,
        };
        return {span.first_row, span.tokens, batch.positions[span.first_row], head, pages};
    }

    const Kernels& kernels_;
    const LayerPages layer_;
};

class StoreKV : public SpanOp {
  public:
    StoreKV(const Kernels& kernels, Tensor keys, Tensor values, LayerPages layer)
        : SpanOp(kernels, layer), keys_(keys), values_(values) {}

    void run_tile(Batch& batch, int index, Worker) override {
        const Tile tile = tile_at(batch, index);
        const int column = tile.head * layer_.head_dim;
        for (int i = 0; i < tile.tokens; i++) {
            const int row = tile.first_row + i;
            kernels_.store_kv(tile.pages, tile.first_position + i, keys_.row(row) + column, values_.row(row) + column);
        }
    }

  private:
    const Tensor keys_, values_;
};

class Attend : public SpanOp {
  public:
    Attend(const Kernels& kernels, Tensor queries, LayerPages layer, Tensor output)
        : SpanOp(kernels, layer),
          queries_(queries),
          output_(output),
          group_(queries.width / (layer.kv_heads * layer.head_dim)) {}

    void run_tile(Batch& batch, int index, Worker) override {
        const Tile tile = tile_at(batch, index), next = tile_at(batch, std::min(index + 1, tile_count(batch) - 1));
        // Shared by all layers, so that it stays in the cache.
        thread_local std::vector<Line> scratch;
        const size_t bytes = sizeof(float) * kernels_.attention_scratch_floats(tile.tokens * group_, layer_.head_dim);
        scratch.resize(std::max(scratch.size(), bytes / sizeof(Line) + 1));

        const int column = tile.head * group_ * layer_.head_dim;
        kernels_.attend({
            .head = tile.pages,
            .queries = queries_.from(tile.first_row, column),
            .output = output_.from(tile.first_row, column),
            .first_position = tile.first_position,
            .tokens = tile.tokens,
            .group = group_,
            .next_head = &next.pages,
            .next_length = next.first_position + next.tokens,
            .scratch = reinterpret_cast<float*>(scratch.data()),
        });
    }

  private:
    struct alignas(kCacheLineBytes) Line {
        float values[kCacheLineBytes / sizeof(float)];
    };

    const Tensor queries_, output_;
    const int group_;
};

class Sample : public Op {
  public:
    Sample(const Kernels& kernels, Tensor logits, int threads)
        : logits_(logits), samplers_(threads, Sampler(kernels, logits.width)) {}

    int tile_count(const Batch& batch) const override { return batch.readouts.size(); }

    void run_tile(Batch& batch, int tile, Worker worker) override {
        samplers_[worker.lane].sample(logits_.row(tile), batch.readouts[tile]);
    }

  private:
    const Tensor logits_;
    std::vector<Sampler> samplers_;
};

}  // namespace

OpPointer make_embed(const Kernels& kernels, Matrix table, Tensor output) {
    require(output.width == table.depth && !output.per_readout, "embed: the shapes do not agree");
    return for_each_row(output, [=, &kernels](const Batch& batch, int row) {
        if (size_t(row) < batch.embeddings.size() && !batch.embeddings[row].empty()) {
            std::copy_n(batch.embeddings[row].data(), output.width, output.row(row));
        } else {
            table.read_column(kernels, batch.tokens[row], output.row(row));
        }
    });
}

OpPointer make_rms_norm(const Kernels& kernels, Tensor input, std::vector<float> scale, float epsilon, Tensor output) {
    require(same_shape(input, output) && int(scale.size()) == input.width, "rms_norm: the shapes do not agree");
    return for_each_row(output, [=, &kernels](const Batch&, int row) {
        kernels.rms_norm(input.row(row), scale.data(), epsilon, input.width, output.row(row));
    });
}

OpPointer make_quantize(const Kernels& kernels, Tensor input, Tensor output) {
    require(output.width == quantized_width(input.width) && input.per_readout == output.per_readout,
            "quantize: the shapes do not agree");
    return for_each_row(output, [=, &kernels](const Batch&, int row) {
        kernels.quantize(input.row(row), input.width, output.row(row));
    });
}

OpPointer make_linear(const Kernels& kernels, Tensor input, Matrix matrix, std::vector<float> bias, bool gated,
                      std::optional<Tensor> add, Tensor output) {
    const int input_width = matrix.format == WeightFormat::int8 ? quantized_width(matrix.depth) : matrix.depth;
    require(input.width == input_width && input.per_readout == output.per_readout &&
                divide_up(output.width, gated ? matrix.lanes : matrix.panel_columns()) == matrix.panels &&
                (bias.empty() || int(bias.size()) == matrix.panels * matrix.panel_columns()) &&
                (!add || (!gated && same_shape(*add, output))),
            "linear: the shapes do not agree");
    return std::make_unique<Linear>(kernels, input, matrix, std::move(bias), gated, add, output);
}

OpPointer make_rotary_angles(std::vector<float> frequencies, Tensor output) {
    const int half = frequencies.size();
    require(output.width == 2 * half && !output.per_readout, "rotary_angles: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, int row) {
        for (int i = 0; i < half; i++) {
            // The angle is rounded to float32 as it was in training. In double, all maths libraries then
            // agree to far more bits than are kept.
            const double angle = float(batch.positions[row]) * frequencies[i];
            output.row(row)[i] = std::cos(angle);
            output.row(row)[half + i] = std::sin(angle);
        }
    });
}

OpPointer make_rotary(const Kernels& kernels, Tensor input, Tensor angles, Tensor output) {
    require(same_shape(input, output) && input.width % angles.width == 0 && input.per_readout == angles.per_readout,
            "rotary: the shapes do not agree");
    return for_each_row(output, [=, &kernels](const Batch&, int row) {
        kernels.rotate(input.row(row), angles.row(row), angles.width, input.width, output.row(row));
    });
}

OpPointer make_store_kv(const Kernels& kernels, Tensor keys, Tensor values, LayerPages layer) {
    require(same_shape(keys, values) && keys.width == layer.kv_heads * layer.head_dim && !keys.per_readout,
            "store_kv: the shapes do not agree");
    return std::make_unique<StoreKV>(kernels, keys, values, layer);
}

OpPointer make_attend(const Kernels& kernels, Tensor queries, LayerPages layer, Tensor output) {
    require(
        same_shape(queries, output) && queries.width % (layer.kv_heads * layer.head_dim) == 0 && !queries.per_readout,
        "attend: the shapes do not agree");
    return std::make_unique<Attend>(kernels, queries, layer, output);
}

OpPointer make_readout_rows(Tensor input, Tensor output) {
    require(input.width == output.width && !input.per_readout && output.per_readout,
            "readout_rows: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, int row) {
        std::copy_n(input.row(batch.readouts[row].row), input.width, output.row(row));
    });
}

OpPointer make_report_hidden_state(Tensor input) {
    require(input.per_readout, "report_hidden_state: the input must have a row for each readout");
    return for_each_row(input, [=](Batch& batch, int row) {
        Readout& readout = batch.readouts[row];
        if (readout.logprob_options && readout.logprob_options->hidden_state) {
            readout.hidden_state.assign(input.row(row), input.row(row) + input.width);
        }
    });
}

OpPointer make_sample(const Kernels& kernels, Tensor logits, int threads) {
    require(logits.per_readout, "sample: logits must have a row for each readout");
    return std::make_unique<Sample>(kernels, logits, threads);
}

}  // namespace baton
