#include "sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "common.h"
#include "elementary.h"

namespace baton {
namespace {

// The model's logits are kept finite, and -inf is left to mean "forbidden". So however bad the logits are, a
// forbidden token is chosen only if there is no other.
constexpr float kForbidden = -std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSmallest = std::numeric_limits<float>::min();

float finite(float x) { return x > -kLargest ? std::min(x, kLargest) : -kLargest; }

// An integer that sorts as the float does.
uint32_t sort_key(float x) {
    const auto bits = std::bit_cast<uint32_t>(x);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Returns how many it copied. Most stretches have none, which a vectorised loop detects quickly.
int copy_at_least(std::span<const float> values, float least, float* output) {
    constexpr size_t kStretch = 64;
    int count = 0;
    for (size_t first = 0; first < values.size(); first += kStretch) {
        const auto stretch = values.subspan(first, std::min(kStretch, values.size() - first));
        int found = 0;
        for (const float value : stretch) found += value >= least;
        if (found == 0) continue;
        for (const float value : stretch) {
            output[count] = value;
            count += value >= least;
        }
    }
    return count;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kernels.lanes)),
      raw_logits_(padded_size_),
      weights_(padded_size_),
      candidates_(padded_size_),
      counts_(vocab_size) {}

void Sampler::sample(float* logits, SampleRow& sample_row) {
    sample_row.has_finite_logits = kernels_.make_finite(logits, vocab_size_);
    if (sample_row.logprob_options) std::copy_n(logits, padded_size_, raw_logits_.begin());
    sample_row.token = sample_row.given_token ? *sample_row.given_token : choose(logits, sample_row);
    if (sample_row.logprob_options) {
        sample_row.logprobs = report(raw_logits_.data(), sample_row.token, *sample_row.logprob_options);
    }
}

int Sampler::choose(float* logits, const SampleRow& sample_row) {
    penalize(logits, sample_row);
    for (const auto& [token, bias] : sample_row.sampling.logit_bias) logits[token] = finite(logits[token] + bias);
    for (const int token : sample_row.banned) logits[token] = kForbidden;
    if (sample_row.allowed) {
        const char* mask = sample_row.allowed->data();
        for (int token = 0; token < vocab_size_; token++) {
            if (!(mask[token / 8] >> token % 8 & 1)) logits[token] = kForbidden;
        }
    }
    const int best = kernels_.argmax(logits, padded_size_);
    const bool is_random = sample_row.sampling.temperature > 0 && logits[best] != kForbidden;
    return is_random ? draw(logits, logits[best], sample_row) : best;
}

void Sampler::penalize(float* logits, const SampleRow& sample_row) {
    const Sampling& sampling = sample_row.sampling;
    // A count is 1 for a token in the history, plus the number of times that it was output.
    for (size_t i = 0; i < sample_row.history.size(); i++) {
        int32_t& count = counts_[sample_row.history[i]];
        count = std::max(count, 1) + (i >= size_t(sample_row.prompt_length));
    }
    for (const int token : sample_row.history) {
        const int outputs = std::exchange(counts_[token], 0) - 1;
        if (outputs < 0) continue;
        float logit = logits[token];
        logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
        if (outputs > 0) logit -= sampling.frequency_penalty * outputs + sampling.presence_penalty;
        logits[token] = finite(logit);
    }
}

int Sampler::draw(const float* logits, float peak, const SampleRow& sample_row) {
    const Sampling& sampling = sample_row.sampling;
    const bool has_top_k = sampling.top_k > 0 && sampling.top_k < vocab_size_;
    const float least_logit = has_top_k ? kth_largest(logits, sampling.top_k) : -kLargest;
    const float scale = std::clamp<double>(1 / sampling.temperature, kSmallest, kLargest);
    float* weights = weights_.data();
    double total = kernels_.exponentiate(logits, padded_size_, peak, scale, least_logit, weights);

    float least_weight = std::min(sampling.min_p, 1.0f);  // the likeliest token weighs 1
    if (sampling.top_p < 1) {
        // Tokens below this weight sum to less than top-p discards, so none of them can be kept.
        const float negligible = std::min((1 - sampling.top_p) * total / vocab_size_ / 2, 1.0);
        least_weight = std::max(least_weight, threshold(weights, negligible, Measure::mass, sampling.top_p * total));
    }
    if (least_weight > 0) total = kernels_.truncate(weights, padded_size_, least_weight);

    const double point = sample_row.draw * total;
    double passed = 0;
    for (int token = 0; token < vocab_size_; token++) {
        passed += weights[token];
        if (passed > point && weights[token] > 0) return token;
    }
    // Rounding put the point past the end.
    int last = vocab_size_ - 1;
    while (last > 0 && weights[last] == 0) last--;
    return last;
}

Logprobs Sampler::report(const float* logits, int token, const LogprobOptions& options) {
    const float peak = logits[kernels_.argmax(logits, padded_size_)];
    const double log_total =
        elementary::log(kernels_.exponentiate(logits, padded_size_, peak, 1, -kLargest, weights_.data()));
    const auto logprob = [&](int id) { return finite(logits[id] - peak - log_total); };

    Logprobs result{logprob(token), {}, {}};
    for (const int id : options.token_ids) result.requested.push_back(logprob(id));
    if (const int count = std::min(options.top, vocab_size_); count > 0) {
        const float least = kth_largest(logits, count);
        for (int id = 0; id < vocab_size_; id++) {
            if (logits[id] >= least) result.top.emplace_back(id, logprob(id));
        }
        std::partial_sort(result.top.begin(), result.top.begin() + count, result.top.end(), [&](auto a, auto b) {
            return std::pair(-logits[a.first], a.first) < std::pair(-logits[b.first], b.first);
        });
        result.top.resize(count);
    }
    return result;
}

float Sampler::kth_largest(const float* values, int k) {
    // Each of k stretches has a value as large as the least of their peaks, which rules out most of the rest.
    const int stretch = padded_size_ / k / kernels_.lanes * kernels_.lanes;
    float at_least = stretch > 0 ? kLargest : kForbidden;
    for (int first = 0; first < k * stretch; first += stretch) {
        at_least = std::min(at_least, values[first + kernels_.argmax(values + first, stretch)]);
    }
    return threshold(values, at_least, Measure::count, k);
}

// A radix select: the largest value such that it and those above it measure `target`. The caller knows it to be at
// least `at_least`.
float Sampler::threshold(const float* values, float at_least, Measure measure, double target) {
    float* candidates = candidates_.data();
    int count = copy_at_least({values, size_t(vocab_size_)}, at_least, candidates);
    for (int shift = 24; shift >= 0 && count > 1; shift -= 8) {
        const auto digit_of = [shift](float x) { return int(sort_key(x) >> shift & 0xff); };
        std::array<double, 256> sizes{};
        int lowest = 255;
        for (int i = 0; i < count; i++) {
            sizes[digit_of(candidates[i])] += measure == Measure::mass ? candidates[i] : 1;
            lowest = std::min(lowest, digit_of(candidates[i]));
        }
        int digit = 255;
        for (; digit > lowest && (sizes[digit] == 0 || sizes[digit] < target); digit--) target -= sizes[digit];
        count =
            std::remove_if(candidates, candidates + count, [&](float x) { return digit_of(x) != digit; }) - candidates;
    }
    return candidates[0];
}

}  // namespace baton
