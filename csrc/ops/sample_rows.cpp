// The ops that produce a step's results: row selection, hidden states and sampling.
#include <algorithm>

#include "ops.h"
#include "sampler.h"

namespace baton {
namespace {

// Also checks that every token's row is finite. A bad row may not be sampled, and its KV was clamped when stored.
class SampledRows : public Op {
  public:
    SampledRows(Tensor input, Pooling pooling, Tensor output) : input_(input), output_(output), pooling_(pooling) {}

    int tile_count(const Batch& batch) const override {
        return divide_up(std::max(input_.rows(batch), output_.rows(batch)), kTileRows);
    }

    void run_tile(Batch& batch, int tile, Worker) override {
        const int first = tile * kTileRows, end = first + kTileRows;
        for (int row = first; row < std::min(end, input_.rows(batch)); row++) {
            int finite = 0;  // counted, so that the compiler vectorises the loop
            for (const float x : std::span(input_.row(row), input_.width)) finite += x * 0 == 0;
            if (finite < input_.width) batch.is_row_finite[row] = false;
        }
        for (int row = first; row < std::min(end, output_.rows(batch)); row++) {
            const int last = batch.sample_rows[row].row;
            pool(pooling_ == Pooling::last ? last : last - batch.positions[last], last, output_.row(row));
        }
    }

  private:
    static constexpr int kTileRows = 8;

    void pool(int first, int last, float* pooled) const {
        const int width = input_.width;
        std::copy_n(input_.row(first), width, pooled);
        for (int row = first + 1; row <= last && pooling_ != Pooling::cls; row++) {
            const float* values = input_.row(row);
            for (int i = 0; i < width; i++)
                pooled[i] = pooling_ == Pooling::max ? std::max(pooled[i], values[i]) : pooled[i] + values[i];
        }
        for (int i = 0; i < width && pooling_ == Pooling::mean; i++) pooled[i] /= last - first + 1;
    }

    const Tensor input_, output_;
    const Pooling pooling_;
};

class Sample : public Op {
  public:
    Sample(const Kernels& kernels, Tensor logits, int threads)
        : logits_(logits), samplers_(threads, Sampler(kernels, logits.width)) {}

    bool needs_masks() const override { return true; }

    int tile_count(const Batch& batch) const override { return batch.sample_rows.size(); }

    void run_tile(Batch& batch, int tile, Worker worker) override {
        samplers_[worker.lane].sample(logits_.row(tile), batch.sample_rows[tile]);
    }

  private:
    const Tensor logits_;
    std::vector<Sampler> samplers_;
};

}  // namespace

OpPointer make_sampled_rows(OpContext& context, Tensor input, Pooling pooling, Tensor output) {
    require(input.width == output.width && input.per_token() && output.per_sample_row && output.copies == 1,
            "sampled_rows: the shapes do not agree");
    context.limits.needs_whole_prompts |= pooling != Pooling::last;
    return std::make_unique<SampledRows>(input, pooling, output);
}

OpPointer make_report_hidden_state(OpContext&, Tensor input) {
    require(input.per_sample_row && input.copies == 1,
            "report_hidden_state: the input must have a row for each sample row");
    return for_each_row(input, [=](Batch& batch, int row) {
        SampleRow& sample_row = batch.sample_rows[row];
        if (sample_row.logprob_options && sample_row.logprob_options->hidden_state) {
            sample_row.hidden_state.assign(input.row(row), input.row(row) + input.width);
        }
    });
}

OpPointer make_sample(OpContext& context, Tensor logits) {
    require(logits.per_sample_row, "sample: logits must have a row for each sample row");
    context.limits.logit_count = logits.width;
    return std::make_unique<Sample>(context.kernels, logits, context.threads);
}

}  // namespace baton
