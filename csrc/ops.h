// The ops of a recorded program. Each cuts its work on a batch into tiles and hands them to the kernels.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "batch.h"
#include "kernels/kernels.h"
#include "matrix.h"
#include "thread_pool.h"

namespace baton {

// Activations: a row for each token of the batch, or for each readout. Rows have room for whole panels.
struct Tensor {
    float* data;
    ptrdiff_t stride;
    int width;
    bool per_readout;

    int rows(const Batch& batch) const { return per_readout ? batch.readouts.size() : batch.tokens.size(); }
    float* row(int index) const { return data + index * stride; }
    Rows from(int first_row, int first_column) const { return {row(first_row) + first_column, stride}; }
};

// One layer's part of the pool.
struct LayerPages {
    char* base;
    ptrdiff_t page_stride_bytes;
    int page_size, kv_heads, head_dim;
    bool is_float16;

    size_t head_bytes() const { return size_t(2) * head_dim * page_size * (is_float16 ? 2 : 4); }
};

class Op {
  public:
    virtual ~Op() = default;
    virtual int tile_count(const Batch&) const = 0;
    virtual void run_tile(Batch&, int tile, Worker) = 0;
    // The first weights of the worker's lane, if the op streams any.
    virtual std::span<const char> first_weights(const Batch&, Worker) const { return {}; }
    virtual bool streams_weights() const { return false; }

    const Op* next_to_stream = nullptr;
};

using OpPointer = std::unique_ptr<Op>;

// baton/backends/ops.py says what each computes. They throw if the shapes do not agree.
OpPointer make_embed(const Kernels&, Matrix table, Tensor output);
OpPointer make_rms_norm(const Kernels&, Tensor input, std::vector<float> scale, float epsilon, Tensor output);
OpPointer make_quantize(const Kernels&, Tensor input, Tensor output);  // the input of an int8 product
OpPointer make_linear(const Kernels&, Tensor input, Matrix, std::vector<float> bias, bool gated,
                      std::optional<Tensor> add, Tensor output);
OpPointer make_rotary_angles(std::vector<float> frequencies, Tensor output);
OpPointer make_rotary(const Kernels&, Tensor input, Tensor angles, Tensor output);
OpPointer make_store_kv(const Kernels&, Tensor keys, Tensor values, LayerPages);
OpPointer make_attend(const Kernels&, Tensor queries, LayerPages, Tensor output);
OpPointer make_readout_rows(Tensor input, Tensor output);
OpPointer make_report_hidden_state(Tensor input);
OpPointer make_sample(const Kernels&, Tensor logits, int threads);

}  // namespace baton
