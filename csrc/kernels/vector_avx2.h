#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace baton::avx2 {

constexpr int kLanes = 8;
constexpr int kPassRows = 6;  // 12 of the 16 registers hold sums
constexpr int kInt8PassRows = 3;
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

constexpr int kWeightOffset = 0;

// The instruction takes one side unsigned and saturates, which the weights' magnitudes never make it do.
inline Ints dot4(Ints sums, Ints weights, Ints inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs);
    sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // or the compiler puts off the additions, and keeps all their terms on the stack
    return sums;
}

}  // namespace baton::avx2
