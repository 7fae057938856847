// Four lanes in the compiler's own vector types, for any processor.
#pragma once

#include "kernels.h"

namespace baton::portable {

constexpr int kLanes = 4;
constexpr int kPassRows = 4;
constexpr int kInt8PassRows = 2, kQuantizedPassRows = 2;
using Ints = int32_t __attribute__((vector_size(16)));
using Vec = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));

inline Vec broadcast(float x) { return Vec{x, x, x, x}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

#if defined(__FP_FAST_FMAF)
inline Vec fma(Vec a, Vec b, Vec c) {
    for (int lane = 0; lane < kLanes; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
}
#else
// Without the instruction, the C library's `fmaf` is far slower than this. A product of floats is exact in a double,
// but the sum is rounded twice: to a double and then to a float. An inexact sum is therefore made odd, since an odd
// double is never halfway between two floats.
__attribute__((noinline, cold)) inline Vec fma_rounding_to_odd(Vec a, Vec b, Vec c) {
    for (int lane = 0; lane < kLanes; lane++) {
        const double product = double(a[lane]) * b[lane], sum = product + c[lane], added = sum - product;
        const double error = (product - (sum - added)) + (c[lane] - added);  // exact, and NaN if the sum is infinite
        uint64_t bits = __builtin_bit_cast(uint64_t, sum);
        if ((error < 0 || error > 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
        c[lane] = __builtin_bit_cast(double, bits);
    }
    return c;
}

inline Vec fma(Vec a, Vec b, Vec c) {
    using Doubles = double __attribute__((vector_size(32)));
    using Longs = uint64_t __attribute__((vector_size(32)));
    using TwoLongs = uint64_t __attribute__((vector_size(16)));
    const Doubles sums =
        __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) + __builtin_convertvector(c, Doubles);
    const Vec rounded = __builtin_convertvector(sums, Vec);
    // Only a sum that is halfway between two floats may have been rounded wrongly. Among subnormals, any might be.
    const Words dropped = __builtin_convertvector(Longs(sums), Words) << 3, size = Words(rounded) & 0x7fffffff;
    const TwoLongs is_in_doubt = TwoLongs((dropped == 0x80000000) | (size - 1 < 0x00800000));
    return is_in_doubt[0] | is_in_doubt[1] ? fma_rounding_to_odd(a, b, c) : rounded;
}
#endif

// The conversions are for finite values, which is all that weights and the pool hold.
constexpr uint32_t kExponentGap = (127 - 15) << 23;
constexpr float kSmallestNormalHalf = 0x1p-14f;

inline Vec load(const uint16_t* halves) {
    Halves narrow;
    __builtin_memcpy(&narrow, halves, sizeof narrow);
    const Words bits = __builtin_convertvector(narrow, Words);
    const Vec normal = Vec(((bits & 0x7fff) << 13) + kExponentGap);
    // A subnormal was read as (1 + fraction) * 2^-15, and is fraction * 2^-14.
    const Vec size = normal < kSmallestNormalHalf ? normal * 2.0f - kSmallestNormalHalf : normal;
    return Vec(Words(size) | (bits & 0x8000) << 16);
}

inline void store(uint16_t* halves, Vec x) {
    const Words size = Words(x) & 0x7fffffff;
    const Words normal = (size - kExponentGap + 0xfff + (size >> 13 & 1)) >> 13;  // ties go to even
    // Floats from 0.5 up are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const Words subnormal = Words(Vec(size) + 0.5f) - Words(broadcast(0.5f));
    const Words bits = (Vec(size) < kSmallestNormalHalf ? subnormal : normal) | (Words(x) >> 16 & 0x8000);
    const Halves narrow = __builtin_convertvector(bits, Halves);
    __builtin_memcpy(halves, &narrow, sizeof narrow);
}

using Level = int8_t;
constexpr int kWeightOffset = 0;

inline Ints load(const int8_t* levels) {
    Ints x;
    __builtin_memcpy(&x, levels, sizeof x);
    return x;
}

inline Ints dot(Ints sums, Ints weights, Ints inputs) {
    // In 16 bits, which every processor multiplies well: the even bytes, then the odd. Two products fit.
    using Shorts = int16_t __attribute__((vector_size(16)));
    const Shorts a = Shorts(weights), b = Shorts(inputs);
    const Ints pairs = Ints((Shorts(Words(a) << 8) >> 8) * (Shorts(Words(b) << 8) >> 8) + (a >> 8) * (b >> 8));
    return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

constexpr bool kHasShortSums = false;
inline Ints add_short_sums(Ints sums) { return sums; }
inline Ints dot_small(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }
inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }

inline Ints widen_bytes(const void* bytes) {
    const int8_t* each = static_cast<const int8_t*>(bytes);
    return Ints{each[0], each[1], each[2], each[3]};
}

inline Ints look_up(const int8_t* table, Ints indices) {
    using Bytes = int8_t __attribute__((vector_size(16)));
    Bytes bytes = Bytes(indices);
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return Ints(bytes);
}

}  // namespace baton::portable
