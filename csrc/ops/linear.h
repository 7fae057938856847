#pragma once

#include <vector>

#include "matrix.h"
#include "op.h"

namespace baton {

bool can_multiply(const Tensor& input, const Matrix&, bool gated, const Tensor& output);

// A grouped GEMM: many matrices of one shape, each for its own rows or columns. A tile is one panel for one block of
// rows.
class GroupedLinear : public Op {
  public:
    // The tensors are as wide as one matrix's part of them.
    GroupedLinear(const Kernels&, Tensor input, std::vector<Matrix>, bool gated, Tensor output);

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
    const bool gated_;
};

}  // namespace baton
