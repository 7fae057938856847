#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace baton::avx2 {

constexpr int kLanes = 8;
constexpr int kPassRows = 6;  // 12 of the 16 registers hold sums
constexpr int kInt8PassRows = 6, kQuantizedPassRows = 4;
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

constexpr bool kHasShortSums = true;

inline Ints add_short_sums(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

inline Ints dot_small(Ints sums, Ints weights, Ints inputs) {
    __m256i added = _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
    asm("" : "+x"(added));
    return Ints(added);
}

// The weights' signs move to the inputs. Their magnitudes never make the instruction saturate.
inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
    sums += add_short_sums(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs)));
    asm("" : "+x"(sums));
    return sums;
}

inline Ints widen_bytes(const void* bytes) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes))));
}

inline Ints look_up(const int8_t* table, Ints indices) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
    return Ints(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

}  // namespace baton::avx2
