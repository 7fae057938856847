// Serves two sets: with the dot product instructions, and without.
#pragma once

#include <arm_neon.h>

#include "kernels.h"

namespace baton::BATON_ISA {

constexpr int kLanes = 4;
constexpr int kPassRows = 8;  // 16 of the 32 registers hold sums, and 8 the inputs that they broadcast
constexpr int kInt8PassRows = 4, kQuantizedPassRows = 4;
using Vec = float32x4_t;
using Ints = int32x4_t;

inline Vec broadcast(float x) { return vdupq_n_f32(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// NEON's own would pass a NaN on.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

inline Vec load(const uint16_t* halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves))); }
inline void store(uint16_t* halves, Vec x) { vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

using Level = int8_t;
constexpr int kWeightOffset = 0;

inline Ints load(const int8_t* levels) { return vreinterpretq_s32_s8(vld1q_s8(levels)); }

inline Ints dot(Ints sums, Ints weights, Ints inputs) {
    const int8x16_t a = vreinterpretq_s8_s32(weights), b = vreinterpretq_s8_s32(inputs);
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, a, b);
#else
    // Two products of at most 128 * 127 fit in 16 bits.
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

constexpr bool kHasShortSums = false;
inline Ints add_short_sums(Ints sums) { return sums; }
inline Ints dot_small(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }
inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }

inline Ints widen_bytes(const void* bytes) {
    int32_t four;
    __builtin_memcpy(&four, bytes, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

inline Ints look_up(const int8_t* table, Ints indices) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(indices)));
}

}  // namespace baton::BATON_ISA
