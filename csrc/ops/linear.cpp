#include "linear.h"

#include <algorithm>

#include "adapters.h"
#include "ops.h"

namespace baton {
namespace {

// A block's input should stay in the second-level cache while the panels stream past it.
int block_rows(const Kernels& kernels, const Matrix& matrix) {
    const InputForm form = input_form(matrix.format);
    const int row_bytes = form == InputForm::rotated_int8
                              ? divide_up(matrix.depth, kInt8Block) * kernels.int8_input_block_bytes
                              : input_floats(form, matrix.depth) * sizeof(float);
    // Grouped codes cost little to read again, and their kernel reads inputs in short runs, which are slow from afar.
    if (matrix.format.codes >= Codes::uint4) return std::clamp((300 << 10) / row_bytes, 24, kMaxBlockRows);
    return std::clamp((600 << 10) / row_bytes, 48, kMaxBlockRows);
}

// A tile is one panel for one block of rows. Consecutive tiles share their rows and walk the panels in order.
// For only a few rows a tile is several panels. With one pass they lie far apart, as streams of their own.
class Linear : public Op {
  public:
    Linear(const Kernels& kernels, Tensor input, Matrix matrix, std::vector<float> bias, std::optional<Activation> gate,
           std::optional<Tensor> add, std::shared_ptr<ReducedRows> reduced, Tensor output)
        : kernels_(kernels),
          input_(input),
          output_(output),
          add_(add),
          matrix_(matrix),
          bias_(std::move(bias)),
          gate_(gate),
          reduced_(std::move(reduced)),
          block_passes_(block_rows(kernels, matrix) / kernels.pass_rows) {}

    void prepare(const Batch& batch) override {
        cut_ = cut_for(batch);
        const int rows = input_.rows(batch);
        block_starts_.assign(1, 0);
        for (int block = 1; block <= cut_.blocks; block++) {
            block_starts_.push_back(part_start(rows, cut_.passes, part_start(cut_.passes, cut_.blocks, block)));
        }
    }

    int tile_count(const Batch&) const override { return cut_.tiles(); }

    void run_tile(Batch& batch, int tile, Worker worker) override {
        const int block = tile / cut_.block_tiles, panel = cut_.first_panel(tile), first_row = block_starts_[block];
        const int first_column = panel * (gate_ ? matrix_.lanes : matrix_.panel_columns());
        const LinearTile work{
            .input = input_.from(first_row, 0),
            .output = output_.from(first_row, first_column),
            .add = add_ ? add_->from(first_row, first_column) : Rows{},
            .rows = block_starts_[block + 1] - first_row,
            .depth = matrix_.depth,
            .format = matrix_.format,
            .panel = matrix_.panel(panel),
            .panel_bytes = ptrdiff_t(matrix_.panel_bytes),
            .bias = bias_.empty() ? nullptr : &bias_[panel * matrix_.panel_columns()],
            .gated = gate_.has_value(),
            .activation = gate_.value_or(Activation::silu),
            .ahead = panel_after(batch, tile, worker),
            .panels = std::min(cut_.panels, divide_up(matrix_.panels - panel, cut_.panel_step)),
            .panel_step = cut_.panel_step,
        };
        const bool is_adapted = !batch.adapter_rows[false].empty() && reduced_ && !reduced_->groups.empty();
        is_adapted ? reduced_->multiply(kernels_, work, first_row, panel) : kernels_.linear(work);
    }

    bool streams_weights() const override { return true; }

    std::span<const char> first_weights(const Batch& batch, Worker worker) const override {
        const Cut cut = cut_for(batch);
        const int panel = cut.first_panel(part_start(cut.tiles(), worker.lanes, worker.lane % worker.lanes));
        const size_t bytes = std::min(kWaitingFetchBytes, (matrix_.panels - panel) * matrix_.panel_bytes);
        return {matrix_.panel(panel), bytes};
    }

  private:
    static constexpr size_t kWaitingFetchBytes = 256 << 10;

    // How a step's GEMM is divided into tiles.
    struct Cut {
        int passes, blocks, block_tiles;
        int panels, panel_step;  // of a tile
        int tile_step;           // from a tile's first panel to the next tile's

        int tiles() const { return blocks * block_tiles; }
        int first_panel(int tile) const { return tile % block_tiles * tile_step; }
    };

    Cut cut_for(const Batch& batch) const {
        const int rows = input_.rows(batch), passes = divide_up(rows, kernels_.pass_rows);
        const int panels = kernels_.panels_at_once(rows, matrix_.format.codes),
                  tiles = divide_up(matrix_.panels, panels);
        const bool are_apart = passes <= 1;
        return {passes, divide_up(passes, block_passes_), tiles, panels, are_apart ? tiles : 1, are_apart ? 1 : panels};
    }

    const void* panel_after(const Batch& batch, int tile, Worker worker) const {
        const int tiles = cut_.tiles();
        const bool stays_in_lane = tile >= part_start(tiles, worker.lanes, worker.lane) &&
                                   tile + 1 < part_start(tiles, worker.lanes, worker.lane + 1);
        if (stays_in_lane || !next_to_stream) return matrix_.panel(cut_.first_panel(tile + 1));
        return next_to_stream->first_weights(batch, worker).data();
    }

    const Kernels& kernels_;
    const Tensor input_, output_;
    const std::optional<Tensor> add_;
    const Matrix matrix_;
    const std::vector<float> bias_;
    const std::optional<Activation> gate_;
    const std::shared_ptr<ReducedRows> reduced_;  // null if adapters cannot change it
    const int block_passes_;
    Cut cut_{};
    std::vector<int> block_starts_;  // and the end of the last
};

class HeadLinear : public GroupedLinear {
  public:
    using GroupedLinear::GroupedLinear;

    void prepare(const Batch& batch) override {
        blocks_.clear();
        for (int head = 0; head < int(matrices_.size()); head++) {
            add_blocks({head, 0, input_.rows(batch), head * input_.width, head * output_.width});
        }
    }
};

}  // namespace

bool can_multiply(const Tensor& input, const Matrix& matrix, std::optional<Activation> gate, const Tensor& output) {
    return input.width == input_floats(input_form(matrix.format), matrix.depth) && same_rows(input, output) &&
           divide_up(output.width, gate ? matrix.lanes : matrix.panel_columns()) == matrix.panels &&
           gate <= Activation::sigmoid;
}

GroupedLinear::GroupedLinear(const Kernels& kernels, Tensor input, std::vector<Matrix> matrices,
                             std::vector<float> biases, std::optional<Activation> gate, Tensor output)
    : input_(input),
      output_(output),
      matrices_(std::move(matrices)),
      kernels_(kernels),
      biases_(std::move(biases)),
      gate_(gate) {
    const auto fits = [&](const Matrix& matrix) { return can_multiply(input, matrix, gate, output); };
    require(!matrices_.empty() && std::ranges::all_of(matrices_, fits) &&
                (biases_.empty() || biases_.size() == matrices_.size() * panels() * matrices_[0].panel_columns()),
            "a grouped product's shapes do not agree");
}

void GroupedLinear::add_blocks(Block group) {
    const int passes = divide_up(group.rows, kernels_.pass_rows);
    const int count = divide_up(passes, block_rows(kernels_, matrices_[group.matrix]) / kernels_.pass_rows);
    const auto start = [&](int index) { return part_start(group.rows, passes, part_start(passes, count, index)); };
    for (int index = 0; index < count; index++) {
        Block& block = blocks_.emplace_back(group);
        block.first_row += start(index);
        block.rows = start(index + 1) - start(index);
    }
}

const char* GroupedLinear::panel_of(int tile) const {
    return matrices_[blocks_[tile / panels()].matrix].panel(tile % panels());
}

void GroupedLinear::run_tile(Batch& batch, int tile, Worker) {
    const Block& block = blocks_[tile / panels()];
    const Matrix& matrix = matrices_[block.matrix];
    const int columns = gate_ ? matrix.lanes : matrix.panel_columns(), first_column = tile % panels() * columns;
    const Rows output = output_.from(block.first_row, block.output_column + first_column);
    const char* ahead = panel_of(std::min(tile + 1, tile_count(batch) - 1));
    if (tile % panels() == panels() - 1) {
        // A kernel with few rows fetches only what follows its own panel, and the next matrix lies elsewhere.
        const size_t bytes = std::min<size_t>(kJustAheadBytes, matrix.panel_bytes);
        for (size_t done = 0; done < bytes; done += kCacheLineBytes) __builtin_prefetch(ahead + done, 0, 2);
    }

    // Kernels write whole panels, and the columns after a group's last may be another group's.
    const int kept_columns = std::min(columns, output_.width - first_column);
    float spare[kMaxBlockRows][2 * kMaxLanes];
    kernels_.linear({
        .input = input_.from(block.first_row, block.input_column),
        .output = kept_columns < columns ? Rows{spare[0], 2 * kMaxLanes} : output,
        .add = {},
        .rows = block.rows,
        .depth = matrix.depth,
        .format = matrix.format,
        .panel = panel_of(tile),
        .panel_bytes = ptrdiff_t(matrix.panel_bytes),
        .bias = biases_.empty() ? nullptr
                                : &biases_[size_t(block.matrix * panels() + tile % panels()) * matrix.panel_columns()],
        .gated = gate_.has_value(),
        .activation = gate_.value_or(Activation::silu),
        .ahead = ahead,
    });
    if (kept_columns == columns) return;
    for (int row = 0; row < block.rows; row++) std::copy_n(spare[row], kept_columns, output.data + row * output.stride);
}

OpPointer make_quantize(OpContext& context, Tensor input, InputForm form, Tensor output) {
    require(form != InputForm::floats && output.width == input_floats(form, input.width) && same_rows(input, output),
            "quantize: the shapes do not agree");
    return for_each_row(output, [=, &kernels = context.kernels](const Batch&, int row) {
        kernels.quantize(form, input.row(row), input.width, output.row(row));
    });
}

OpPointer make_linear(OpContext& context, Tensor input, Matrix matrix, std::vector<float> bias,
                      std::optional<Activation> gate, std::optional<Tensor> add, Tensor output) {
    require(can_multiply(input, matrix, gate, output) &&
                (bias.empty() || int(bias.size()) == matrix.panels * matrix.panel_columns()) &&
                (!add || (!gate && same_shape(*add, output))),
            "linear: the shapes do not agree");
    const std::optional<Tensor> reduced = std::exchange(context.reduced_input, std::nullopt);
    require(!reduced || (same_rows(*reduced, input) && context.products.back().panels == matrix.panels),
            "linear: it is not the product that rows were reduced for");
    return std::make_unique<Linear>(context.kernels, input, matrix, std::move(bias), gate, add,
                                    reduced ? context.reduced_rows : nullptr, output);
}

OpPointer make_head_linear(OpContext& context, Tensor input, Matrix matrix, int heads, Tensor output) {
    require(heads > 0 && matrix.panels % heads == 0 && input.width % heads == 0 && output.width % heads == 0,
            "head_linear: the shapes do not agree");
    std::vector<Matrix> matrices(heads, matrix);
    for (int head = 0; head < heads; head++) {
        matrices[head].panels /= heads;
        matrices[head].data = matrix.panel(head * matrices[head].panels);
    }
    input.width /= heads;
    output.width /= heads;
    return std::make_unique<HeadLinear>(context.kernels, input, std::move(matrices), std::vector<float>(), std::nullopt,
                                        output);
}

}  // namespace baton
