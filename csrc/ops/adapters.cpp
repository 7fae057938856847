#include "adapters.h"

#include "ops.h"

namespace baton {
namespace {

// A tile is one panel of one adapter's `down`, for a block of its rows.
class Reduce : public Op {
  public:
    Reduce(const Kernels& kernels, Tensor input, int product, std::shared_ptr<ReducedRows> reduced)
        : kernels_(kernels), input_(input), product_(product), reduced_(std::move(reduced)) {}

    bool is_for_adapters() const override { return true; }

    void prepare(const Batch& batch) override {
        auto& groups = reduced_->groups;
        groups.clear();
        tiles_.clear();
        size_t floats = 0;
        for (const auto& [adapter, rows] : batch.adapter_rows[input_.per_sample_row]) {
            const std::optional<Factors>& factors = adapter->by_product[product_];
            if (!factors) continue;
            const Matrix& down = factors->down;
            const int count = rows.size();
            for (int first = 0; first < count; first += kBlockRows) {
                for (int panel = 0; panel < down.panels; panel++) {
                    tiles_.push_back({int(groups.size()), first, std::min(kBlockRows, count - first), panel});
                }
            }
            groups.push_back({&*factors, rows, floats, down.panels * down.panel_columns()});
            floats += rows.size() * groups.back().stride;
        }
        if (floats > reduced_->values.size()) reduced_->values.resize(floats);
    }

    int tile_count(const Batch&) const override { return tiles_.size(); }

    void run_tile(Batch& batch, int index, Worker) override {
        const Tile& tile = tiles_[index];
        const ReducedRows::Group& group = reduced_->groups[tile.group];
        const Matrix& down = group.factors->down;
        Rows output = reduced_->from(group, tile.first);
        output.data += tile.panel * down.panel_columns();
        kernels_.linear({
            .input = together(group.rows.subspan(tile.first, tile.rows)),
            .output = output,
            .add = {},
            .rows = tile.rows,
            .depth = down.depth,
            .format = down.format,
            .panel = panel_of(tile),
            .panel_bytes = ptrdiff_t(down.panel_bytes),
            .bias = nullptr,
            .gated = false,
            .activation = Activation::silu,
            .ahead = panel_of(tiles_[std::min(index + 1, tile_count(batch) - 1)]),
        });
    }

  private:
    static constexpr int kBlockRows = 2 * kMaxPassRows;

    struct Tile {
        int group, first, rows, panel;
    };

    const char* panel_of(const Tile& tile) const {
        return reduced_->groups[tile.group].factors->down.panel(tile.panel);
    }

    // Rows are copied only if others lie between them.
    Rows together(std::span<const int> rows) const {
        if (rows.back() - rows.front() + 1 == int(rows.size())) return input_.from(rows.front(), 0);
        const ptrdiff_t stride = input_.width + kMaxLanes;
        float* copies = scratch_floats(rows.size() * stride);
        for (size_t i = 0; i < rows.size(); i++) std::copy_n(input_.row(rows[i]), input_.width, copies + i * stride);
        return {copies, stride};
    }

    const Kernels& kernels_;
    const Tensor input_;
    const int product_;
    const std::shared_ptr<ReducedRows> reduced_;
    std::vector<Tile> tiles_;
};

}  // namespace

void ReducedRows::multiply(const Kernels& kernels, LinearTile tile, int first_row, int first_panel) {
    const int panel_columns = 2 * kernels.lanes, stride = tile.panels * panel_columns;
    float* next = scratch_floats(tile.rows * stride);
    const float* deltas[kMaxBlockRows];
    std::fill_n(deltas, tile.rows, nullptr);
    for (const Group& group : groups) {
        const auto first = std::ranges::lower_bound(group.rows, first_row);
        const auto end = std::ranges::lower_bound(group.rows, first_row + tile.rows);
        if (first == end) continue;
        for (int p = 0; p < tile.panels; p++) {
            kernels.expand(group.factors->up[first_panel + p * tile.panel_step],
                           from(group, first - group.rows.begin()), end - first, {next + p * panel_columns, stride});
        }
        for (auto row = first; row != end; ++row, next += stride) deltas[*row - first_row] = next;
    }
    tile.deltas = deltas;
    kernels.linear(tile);
}

OpPointer make_reduce_for_adapters(OpContext& context, Tensor input, Matrix matrix) {
    require(input.copies == 1 && input.members == 1 && input.width == matrix.depth,
            "reduce_for_adapters: the shapes do not agree");
    if (!context.reduced_rows) context.reduced_rows = std::make_shared<ReducedRows>();
    context.products.push_back(matrix);
    context.reduced_input = input;
    return std::make_unique<Reduce>(context.kernels, input, context.products.size() - 1, context.reduced_rows);
}

}  // namespace baton
