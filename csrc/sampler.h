#pragma once

#include <vector>

#include "batch.h"
#include "kernels/kernels.h"

namespace baton {

// Turns a row of logits into a token. It holds scratch memory, so each thread has its own.
class Sampler {
  public:
    Sampler(const Kernels& kernels, int vocab_size);

    // Sets the readout's results. `logits` is overwritten, and has room to be padded to whole vectors.
    void sample(float* logits, Readout& readout);

  private:
    enum class Measure { count, mass };

    int choose(float* logits, const Readout&);
    void penalize(float* logits, const Readout&);
    int draw(const float* logits, float peak, const Readout&);
    Logprobs report(const float* logits, int token, const LogprobOptions&);
    float threshold(const float* values, float at_least, Measure, double target);
    float kth_largest(const float* values, int k);

    const Kernels& kernels_;
    const int vocab_size_, padded_size_;
    std::vector<float> raw_logits_, weights_, candidates_;
    std::vector<int32_t> counts_;  // all zero between calls
};

}  // namespace baton
