// Kernels that take one row at a time.
#pragma once

#include "vector.h"

namespace baton::BATON_ISA {

inline void widen(Codes format, const uint16_t* source, ptrdiff_t stride, int count, float* output) {
    for (int first = 0; first < count; first += kLanes) {
        const int lanes = lesser(kLanes, count - first);
        uint16_t halves[kLanes] = {};
        Bits shifted{};
        for (int lane = 0; lane < lanes; lane++) {
            halves[lane] = source[(first + lane) * stride];
            shifted[lane] = uint32_t(halves[lane]) << 16;
        }
        const Vec wide = format == Codes::bfloat16 ? Vec(shifted) : load(halves);
        __builtin_memcpy(output + first, &wide, lanes * sizeof(float));
    }
}

inline float sum_of_squares(const float* values, int count) {
    return RowSum::over(0, count, [&](int i, Vec& sum) {
        const Vec x = load_first(values + i, count - i);
        sum = fma(x, x, sum);
    });
}

inline void rms_norm(const float* input, const float* scale, float epsilon, int width, float* output) {
    const float inverse = 1 / __builtin_sqrtf(sum_of_squares(input, width) / width + epsilon);
    for (int i = 0; i < width; i++) output[i] = input[i] * inverse * scale[i];
}

inline void layer_norm(const float* input, const float* scale, const float* bias, float epsilon, int width,
                       float* output) {
    const float mean =
        RowSum::over(0, width, [&](int i, Vec& sum) { sum += load_first(input + i, width - i); }) / width;
    for (int i = 0; i < width; i++) output[i] = input[i] - mean;
    rms_norm(output, scale, epsilon, width, output);
    for (int i = 0; i < width; i++) output[i] += bias[i];
}

// RoPE. `angles` is the pairs' cosines, then their sines. Value i of a head rotates with value i + pairs.
inline void rotate(const float* input, const float* angles, int pairs, int head_dim, int width,
                   float* __restrict output) {
    for (int head = 0; head < width; head += head_dim) {
        for (int i = 0; i < pairs; i++) {
            const float a = input[head + i], b = input[head + pairs + i];
            output[head + i] = a * angles[i] - b * angles[pairs + i];
            output[head + pairs + i] = b * angles[i] + a * angles[pairs + i];
        }
        for (int i = 2 * pairs; i < head_dim; i++) output[head + i] = input[head + i];
    }
}

// x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7.
BATON_INLINE Vec gelu_erf(Vec x) {
    const Vec t = 1.0f / fma(max(x, -x), broadcast(0.231641888f), broadcast(1));
    constexpr float kErfcSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Vec series = broadcast(1.061405429f);
    BATON_UNROLL
    for (const float coefficient : kErfcSeries) series = fma(series, t, broadcast(coefficient));
    const Vec tail = series * t * exp_nonpositive(x * x * -0.5f) * 0.5f;
    return x * (x < Vec{} ? tail : 1.0f - tail);
}

// Each keeps NaN, so that a step can report it.
BATON_INLINE Vec activate_any(Activation activation, Vec x) {
    switch (activation) {
        case Activation::gelu_erf:
            return gelu_erf(x);
        case Activation::relu2:
            return max(Vec{}, x) * x;
        case Activation::tanh: {
            const Vec decay = exp_nonpositive(min(x, -x) * 2.0f), size = (1.0f - decay) / (1.0f + decay);
            return x > Vec{} ? size : x < Vec{} ? -size : x;
        }
        case Activation::identity:
            return x;
        default:
            return activate(activation, x);
    }
}

inline void activate_row(Activation activation, const float* input, int width, float* output) {
    for (int i = 0; i < width; i += kLanes) {
        store_first(output + i, activate_any(activation, load_first(input + i, width - i)), width - i);
    }
}

inline void clamped_swiglu(const float* ups, const float* gates, float alpha, float limit, int width, float* output) {
    for (int i = 0; i < width; i += kLanes) {
        const Vec gate = min(broadcast(limit), load_first(gates + i, width - i));
        const Vec up = min(broadcast(limit), max(broadcast(-limit), load_first(ups + i, width - i)));
        store_first(output + i, times_sigmoid(gate, gate * alpha) * (up + 1.0f), width - i);
    }
}

inline bool make_finite(float* values, int count) {
    Bits changed{};
    for (int i = 0; i < count; i += kLanes) {
        const Vec x = first_lanes_or(load(values + i), count - i, 0), finite = clamp(x, kLargestFloat);
        changed |= Bits(x) ^ Bits(finite);
        store(values + i, first_lanes_or(finite, count - i, -kInfinity));
    }
    for (int lane = 0; lane < kLanes; lane++) {
        if (changed[lane]) return false;
    }
    return true;
}

// The lowest index among equals.
inline int argmax(const float* values, int count) {
    Vec peaks = broadcast(-kInfinity);
    Bits starts{};
    for (int i = 0; i < count; i += kLanes) {
        const Vec x = load(values + i);
        starts = x > peaks ? Bits{} + uint32_t(i) : starts;
        peaks = max(x, peaks);
    }
    const float peak = max_lanes(peaks);
    int best = count;
    for (int lane = 0; lane < kLanes; lane++) {
        if (peaks[lane] == peak) best = lesser(best, starts[lane] + lane);
    }
    return best;
}

// Stores `weight_at(i)` for each vector. Short float sums go into a double, so that the tail is not lost.
template <class WeightAt>
BATON_INLINE double store_and_sum(float* weights, int count, WeightAt weight_at) {
    constexpr int kStretch = 16 * kSumLanes;
    double total = 0;
    for (int first = 0; first < count; first += kStretch) {
        total += RowSum::over(first, lesser(count, first + kStretch), [&](int i, Vec& sum) {
            const Vec weight = weight_at(i);
            store(weights + i, weight);
            sum += weight;
        });
    }
    return total;
}

inline double exponentiate(const float* logits, int count, float peak, float scale, float floor, float* weights) {
    return store_and_sum(weights, count, [&](int i) {
        const Vec logit = load(logits + i);
        return logit >= broadcast(floor) ? exp_nonpositive((logit - peak) * scale) : Vec{};
    });
}

inline double truncate(float* weights, int count, float floor) {
    return store_and_sum(weights, count, [&](int i) {
        const Vec weight = load(weights + i);
        return weight >= broadcast(floor) ? weight : Vec{};
    });
}

}  // namespace baton::BATON_ISA
