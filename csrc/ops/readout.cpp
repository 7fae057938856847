// From the rows of a step to its results.
#include <algorithm>

#include "ops.h"
#include "sampler.h"

namespace baton {
namespace {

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

OpPointer make_readout_rows(OpContext&, Tensor input, Tensor output) {
    require(input.width == output.width && input.per_token() && output.per_readout && output.copies == 1,
            "readout_rows: the shapes do not agree");
    return for_each_row(output, [=](const Batch& batch, int row) {
        std::copy_n(input.row(batch.readouts[row].row), input.width, output.row(row));
    });
}

OpPointer make_report_hidden_state(OpContext&, Tensor input) {
    require(input.per_readout && input.copies == 1, "report_hidden_state: the input must have a row for each readout");
    return for_each_row(input, [=](Batch& batch, int row) {
        Readout& readout = batch.readouts[row];
        if (readout.logprob_options && readout.logprob_options->hidden_state) {
            readout.hidden_state.assign(input.row(row), input.row(row) + input.width);
        }
    });
}

OpPointer make_sample(OpContext& context, Tensor logits) {
    require(logits.per_readout, "sample: logits must have a row for each readout");
    require(logits.width == context.limits.vocab_size, "sample: logits must span the vocabulary");
    return std::make_unique<Sample>(context.kernels, logits, context.threads);
}

}  // namespace baton
