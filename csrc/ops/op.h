// What the ops of a recorded program share. Each cuts its work on a batch into tiles and hands them to the kernels.
#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <span>

#include "batch.h"
#include "common.h"
#include "kernels/kernels.h"
#include "link.h"
#include "thread_pool.h"

namespace baton {

// Activations: `copies` rows per token of the batch, or per sample row. Rows have room for whole panels.
struct Tensor {
    float* data;
    ptrdiff_t stride;
    int width;
    bool per_sample_row;
    int copies;   // 1, but for rows that are grouped by expert
    int members;  // 1, but for rows that are gathered from the data group

    int rows(const Batch& batch) const {
        if (members > 1) return copies * batch.member_starts[per_sample_row].back();
        return copies * (per_sample_row ? batch.sample_rows.size() : batch.tokens.size());
    }
    float* row(int index) const { return data + index * stride; }
    Rows from(int first_row, int first_column) const { return {row(first_row) + first_column, stride}; }
    bool per_token() const { return !per_sample_row && copies == 1 && members == 1; }
};

inline bool same_rows(const Tensor& a, const Tensor& b) {
    return a.per_sample_row == b.per_sample_row && a.copies == b.copies && a.members == b.members;
}
inline bool same_shape(const Tensor& a, const Tensor& b) { return a.width == b.width && same_rows(a, b); }

// One layer's part of the pool. baton/layout says what a head holds.
struct LayerPages {
    char* base;
    ptrdiff_t page_stride_bytes;
    int heads;
    size_t head_bytes;
    StateFormat format;
    bool is_state;

    size_t value_bytes() const { return format == StateFormat::float32 ? 4 : format == StateFormat::int8 ? 1 : 2; }
    char* head(int page, int index) const { return base + page * page_stride_bytes + index * head_bytes; }
    const int32_t* table(const Batch& batch, const Batch::Span& span) const {
        return &(is_state ? batch.state_pages : batch.pages)[span.first_page];
    }
};

class Op {
  public:
    virtual ~Op() = default;
    // Called once a step, on one thread, after the ops before it have ended. If it throws, the step fails.
    virtual void prepare(const Batch&) {}
    virtual int tile_count(const Batch&) const = 0;
    virtual void run_tile(Batch&, int tile, Worker) = 0;
    // The first weights that this thread will read, for prefetching, if they are known before `prepare`.
    virtual std::span<const char> first_weights(const Batch&, Worker) const { return {}; }
    virtual bool streams_weights() const { return false; }
    // Such an op is left out of a step that has no adapter.
    virtual bool is_for_adapters() const { return false; }
    virtual bool needs_masks() const { return false; }

    int index = 0;  // in its program
    const Op* next_to_stream = nullptr;
};

using OpPointer = std::unique_ptr<Op>;
using LinkPointer = std::shared_ptr<GroupLink>;

struct ExpertGroups;
struct ReducedRows;

// The context in which ops are constructed. An op may tighten the limits that steps are checked against.
struct OpContext {
    const Kernels& kernels;
    Limits limits;
    int threads;
    CoreShare share;
    std::set<LinkPointer> links = {};
    std::shared_ptr<ExpertGroups> expert_groups = {};  // of the latest `group_by_expert`
    std::vector<Matrix> products = {};                 // those that adapters may change
    std::shared_ptr<ReducedRows> reduced_rows = {};
    std::optional<Tensor> reduced_input = {};  // from a `reduce_for_adapters` until its `linear`
};

// Room for one tile, aligned to a cache line. All ops on a thread share it, so that it stays in the cache.
float* scratch_floats(size_t count);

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

}  // namespace baton
