#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace baton::avx512 {

constexpr char kName[] = "avx512";
constexpr int kLanes = 16;
constexpr int kPassRows = 12;  // 24 of the 32 registers hold sums
using Vec = float __attribute__((vector_size(64)));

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

}  // namespace baton::avx512
