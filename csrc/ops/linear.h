#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "op.h"

namespace baton {

bool can_multiply(const Tensor& input, const Matrix&, std::optional<Activation> gate, const Tensor& output);

// A grouped GEMM: many matrices of one shape, each for its own rows or columns. A tile is one panel for one block of
// rows.
class GroupedLinear : public Op {
  public:
    // The tensors are as wide as one matrix's part of them.
    // `biases` is empty, or has a value for each packed column of each matrix.
    GroupedLinear(const Kernels&, Tensor input, std::vector<Matrix>, std::vector<float> biases,
                  std::optional<Activation> gate, Tensor output);

    int tile_count(const Batch&) const override { return blocks_.size() * panels(); }
    void run_tile(Batch&, int tile, Worker) override;

  protected:
    struct Block {
        int matrix, first_row, rows, input_column, output_column;
    };

    // Cuts all of one matrix's rows into blocks that fit the cache.
    void add_blocks(Block group);

    const Tensor input_, output_;
    const std::vector<Matrix> matrices_;
    std::vector<Block> blocks_;  // filled by `prepare`

  private:
    int panels() const { return matrices_[0].panels; }
    const char* panel_of(int tile) const;

    const Kernels& kernels_;
    const std::vector<float> biases_;
    const std::optional<Activation> gate_;
};

}  // namespace baton
