#pragma once

#include <vector>

#include "batch.h"
#include "kernels/kernels.h"

namespace baton {

// Turns a row of logits into a token. It holds scratch memory, so each thread has its own.
class Sampler {
  public:
    Sampler(const Kernels& kernels, int vocab_size);

    // Sets the sample row's results. `logits` is overwritten, and has room to be padded to whole vectors.
    void sample(float* logits, SampleRow& sample_row);

  private:
    enum class Measure { count, mass };

    int choose(float* logits, const SampleRow&);
    void penalize(float* logits, const SampleRow&);
    int draw(const float* logits, float peak, const SampleRow&);
    Logprobs report(const float* logits, int token, const LogprobOptions&);
    float threshold(const float* values, float at_least, Measure, double target);
    float kth_largest(const float* values, int k);

    const Kernels& kernels_;
    const int vocab_size_, padded_size_;
    std::vector<float> raw_logits_, weights_, candidates_;
    std::vector<int32_t> counts_;  // all zero between calls
};

}  // namespace baton
