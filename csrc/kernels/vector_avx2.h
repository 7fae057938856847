#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace baton::avx2 {

constexpr int kLanes = 8;
constexpr int kPassRows = 6;  // 12 of the 16 registers hold sums
constexpr int kInt8PassRows = 6;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec broadcast(float x) { return _mm256_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

inline Vec load(const uint16_t* halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
}

inline void store(uint16_t* halves, Vec x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// The instruction for bytes takes one side unsigned and saturates. Widening them costs less than preventing that.
using Level = int16_t;
constexpr int kWeightOffset = 0;

inline Ints load(const int8_t* levels) {
    return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(levels))));
}

inline Ints dot(Ints sums, Ints weights, Ints inputs) {
    sums += Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
    asm("" : "+x"(sums));  // or the compiler puts off the additions, and keeps all their terms on the stack
    return sums;
}

}  // namespace baton::avx2
