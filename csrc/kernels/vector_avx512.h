// Serves two sets: with VNNI, and without.
#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace baton::BATON_ISA {

constexpr int kLanes = 16;
constexpr int kPassRows = 12;  // 24 of the 32 registers hold sums
constexpr int kInt8PassRows = 6, kQuantizedPassRows = 6;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

// The zero-masking forms compile to the plain instructions, which GCC 12 wrongly warns about.
constexpr __mmask16 kAll = 0xffff;

inline Vec broadcast(float x) { return _mm512_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(kAll, a, b); }

inline Vec load(const uint16_t* halves) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
}

inline void store(uint16_t* halves, Vec x) {
    const __m256i rounded = _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(halves), rounded);
}

using Level = int8_t;

inline Ints load(const int8_t* levels) { return Ints(_mm512_loadu_si512(levels)); }

#if defined(__AVX512VNNI__)
constexpr int kWeightOffset = 128;  // the instruction takes one side unsigned

// As an intrinsic, GCC 12 copies each sum to another register and back.
inline Ints dot(Ints sums, Ints weights, Ints inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}

constexpr bool kHasShortSums = false;
inline Ints add_short_sums(Ints sums) { return sums; }
inline Ints dot_small(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }
#else
constexpr int kWeightOffset = 0;

// The instruction takes one side unsigned and saturates, which the weights' magnitudes never make it do.
inline Ints dot(Ints sums, Ints weights, Ints inputs) {
    const __mmask64 negative = _mm512_movepi8_mask(__m512i(weights));
    const __m512i signed_inputs = _mm512_mask_sub_epi8(__m512i(inputs), negative, __m512i{}, __m512i(inputs));
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(weights)), signed_inputs);
    return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

constexpr bool kHasShortSums = true;

inline Ints add_short_sums(Ints sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }

inline Ints dot_small(Ints sums, Ints weights, Ints inputs) {
    __m512i added = _mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
    asm("" : "+v"(added));  // or the compiler puts off the additions, and keeps all their terms on the stack
    return Ints(added);
}
#endif

inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) { return dot(sums, weights, inputs); }

inline Ints widen_bytes(const void* bytes) {
    return Ints(_mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128(static_cast<const __m128i*>(bytes))));
}

inline Ints look_up(const int8_t* table, Ints indices) {
    const __m128i once = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Ints(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, once), __m512i(indices)));
}

}  // namespace baton::BATON_ISA
