// The vector layer. An instruction set's own header gives these, and the rest is built here:
//
// - `Vec`, `broadcast`, `fma`, which rounds once, float16 `load` and `store`, and `max` and `min`, which return their
//   second argument if either is NaN.
// - `Ints`, whose lanes are made of `Level`s, a `load` of them from bytes, and `dot`, which adds to each lane the dot
//   product of its weights and inputs. The inputs are signed, and the weights have `kWeightOffset` added.
// - `dot_bytes`, the same for four bytes in a lane, and `dot_small`, for weights from 0 to 63. If `kHasShortSums`,
//   that keeps two 16-bit sums in a lane, which wrap around, and `add_short_sums` adds the two.
// - `widen_bytes`, which loads a signed byte for each lane, and `look_up`, which indexes 16 bytes by each byte.
#pragma once

#include <utility>

#include BATON_VECTOR_HEADER

#define BATON_INLINE inline __attribute__((always_inline))
#define BATON_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define BATON_UNROLL _Pragma("GCC unroll 16")

namespace baton::BATON_ISA {

static_assert(kLanes <= kMaxLanes && kSumLanes % kLanes == 0 && kPassRows <= kMaxPassRows);

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

constexpr float kInfinity = __builtin_inff();
constexpr float kLargestFloat = __FLT_MAX__;

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return divide_up(a, multiple) * multiple; }

inline Vec load(const float* source) {
    Vec x;
    __builtin_memcpy(&x, source, sizeof x);
    return x;
}

inline void store(float* target, Vec x) { __builtin_memcpy(target, &x, sizeof x); }

// Loads up to a vector, with zeros after it, so that a tail gets the same arithmetic as the body.
inline Vec load_first(const float* source, int count) {
    if (count >= kLanes) return load(source);
    Vec x{};
    __builtin_memcpy(&x, source, count * sizeof(float));
    return x;
}

inline void store_first(float* target, Vec x, int count) {
    if (count >= kLanes) return store(target, x);
    __builtin_memcpy(target, &x, count * sizeof(float));
}

BATON_INLINE Vec lane_indices() {
    Vec index;
    BATON_UNROLL
    for (int lane = 0; lane < kLanes; lane++) index[lane] = lane;
    return index;
}

inline Vec first_lanes_or(Vec x, int count, float fill) {
    return lane_indices() < broadcast(count) ? x : broadcast(fill);
}

// NaN becomes `-limit`.
inline Vec clamp(Vec x, float limit) { return min(max(x, broadcast(-limit)), broadcast(limit)); }

// Adding this much leaves no bits for a fraction.
inline Vec nearest_whole(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }

inline Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// For whole numbers that fit. Narrowing in one step would be compiled lane by lane.
inline void store(int8_t* target, Vec x) {
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    const Bytes bytes =
        __builtin_convertvector(__builtin_convertvector(__builtin_convertvector(x, Ints), Shorts), Bytes);
    __builtin_memcpy(target, &bytes, sizeof bytes);
}

// Each lane takes the value of the one whose index differs in this bit.
template <int Distance>
BATON_INLINE Vec swap_lanes(Vec x) {
    Vec swapped;
    BATON_UNROLL
    for (int lane = 0; lane < kLanes; lane++) swapped[lane] = x[lane ^ Distance];
    return swapped;
}

// Interleaves lanes of `a` and `b`, starting at lane `First` of each.
template <int First, int... Lane>
BATON_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

BATON_INLINE void transpose(Vec (&rows)[kLanes]) {
    constexpr std::make_integer_sequence<int, kLanes> kEachLane;
    BATON_UNROLL
    for (int round = 1; round < kLanes; round *= 2) {
        Vec mixed[kLanes];
        BATON_UNROLL
        for (int r = 0; r < kLanes / 2; r++) {
            mixed[2 * r] = interleave<0>(rows[r], rows[r + kLanes / 2], kEachLane);
            mixed[2 * r + 1] = interleave<kLanes / 2>(rows[r], rows[r + kLanes / 2], kEachLane);
        }
        BATON_UNROLL
        for (int r = 0; r < kLanes; r++) rows[r] = mixed[r];
    }
}

// Combines all lanes pairwise, in a fixed tree.
template <int Distance = kLanes / 2, class Combine>
BATON_INLINE float reduce(Vec x, Combine combine) {
    if constexpr (Distance == 0) {
        return x[0];
    } else {
        return reduce<Distance / 2>(combine(x, swap_lanes<Distance>(x)), combine);
    }
}

// Its order depends on the vector's width, so use it only for sums that are exact. `RowSum` is for the others.
inline float sum_lanes(Vec x) {
    return reduce(x, [](Vec a, Vec b) { return a + b; });
}

inline float max_lanes(Vec x) {
    return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}

// A sum along a row, in the same order for every instruction set: value i is added to partial sum i % `kSumLanes`, and
// those are then added pairwise, at distances of 8, 4, 2 and 1.
struct RowSum {
    static constexpr int kVectors = kSumLanes / kLanes;
    Vec parts[kVectors];

    // The partial sums for the vector of values that starts at `index`.
    Vec& at(int index) { return parts[unsigned(index) / kLanes % kVectors]; }

    // Calls `add(i, its partial sums)` for each vector of values in [first, end). `first` is a multiple of `kSumLanes`.
    template <class Add>
    static BATON_INLINE float over(int first, int end, Add add) {
        RowSum sum{};
        for (int start = first; start < end; start += kSumLanes) {
            BATON_UNROLL
            for (int v = 0; v < kVectors; v++) {
                if (start + v * kLanes < end) add(start + v * kLanes, sum.parts[v]);
            }
        }
        return sum.total();
    }

    BATON_INLINE float total() const {
        RowSum sum = *this;
        BATON_UNROLL
        for (int distance = kVectors / 2; distance > 0; distance /= 2) {
            BATON_UNROLL
            for (int v = 0; v < distance; v++) sum.parts[v] += sum.parts[v + distance];
        }
        return sum_lanes(sum.parts[0]);
    }
};

// e^x for x <= 0, in place. It is exactly 1 at 0, and exactly 0 for NaN and below -87, where subnormals would begin.
// Each operation depends on the previous one, so several vectors are interleaved to hide latency.
template <int Count>
BATON_INLINE void exp_nonpositive(Vec (&x)[Count]) {
    // Adding this leaves round(x / ln 2), biased as an exponent is, in the lowest bits.
    const Vec shifter = broadcast(0x1.8p23f + 127);
    Vec shifted[Count], rest[Count], series[Count];
    BATON_UNROLL
    for (int v = 0; v < Count; v++) {
        shifted[v] = fma(x[v], broadcast(1.44269504f), shifter);
        const Vec n = shifted[v] - shifter;
        // ln 2 in two parts, of which the first is short enough for its product to be exact.
        rest[v] = fma(n, broadcast(-1.42860677e-6f), fma(n, broadcast(-0x1.62e4p-1f), x[v]));
        series[v] = broadcast(1.0f / 720);
    }
    constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    BATON_UNROLL
    for (const float coefficient : kTaylor) {
        BATON_UNROLL
        for (int v = 0; v < Count; v++) series[v] = fma(series[v], rest[v], broadcast(coefficient));
    }
    BATON_UNROLL
    for (int v = 0; v < Count; v++) x[v] = x[v] > broadcast(-87) ? series[v] * Vec(Bits(shifted[v]) << 23) : Vec{};
}

BATON_INLINE Vec exp_nonpositive(Vec x) {
    Vec one[] = {x};
    exp_nonpositive(one);
    return one[0];
}

// x * sigmoid(gate).
BATON_INLINE Vec times_sigmoid(Vec x, Vec gate) {
    const Vec decay = exp_nonpositive(min(gate, -gate));
    return (gate < Vec{} ? x * decay : x) / (decay + 1.0f);
}

BATON_INLINE Vec activate(Activation activation, Vec x) {
    // gelu's (1 + tanh(y)) / 2 is sigmoid(2y).
    const Vec gate =
        activation == Activation::gelu ? x * fma(x * x, broadcast(0.0713548163f), broadcast(1.59576912f)) : x;
    return times_sigmoid(activation == Activation::sigmoid ? broadcast(1) : x, gate);
}

}  // namespace baton::BATON_ISA
