// The register tile behind every product: weights, attention scores and attention values.
#pragma once

#include "vector.h"

namespace baton::BATON_ISA {

// sums[r][v] += left[r][k] * right(k)[v], for k = 0, 1, ... in turn. A sum never meets another row, so its
// bits are the same for any `Height` and `Width`. `next_right` fills in one k's vectors on each call.
template <int Height, int Width, class NextRight>
BATON_INLINE void multiply_add(Vec (&sums)[Height][Width], Rows left, int depth, NextRight next_right) {
    // One pointer serves four rows. Left to itself the compiler keeps one a row, and runs out of registers.
    constexpr int kPointers = divide_up(Height, 4);
    const float* pointers[kPointers];
    BATON_UNROLL
    for (int p = 0; p < kPointers; p++) pointers[p] = left.data + 4 * p * left.stride;

    for (int k = 0; k < depth; k++) {
        Vec right[Width];
        next_right(right);
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            const Vec x = broadcast(pointers[r / 4][r % 4 * left.stride]);
            BATON_UNROLL
            for (int v = 0; v < Width; v++) sums[r][v] = fma(x, right[v], sums[r][v]);
        }
        BATON_UNROLL
        for (int p = 0; p < kPointers; p++) {
            const float* next = pointers[p] + 1;
            asm("" : "+r"(next));
            pointers[p] = next;
        }
    }
}

// Calls `body.operator()<height>()`, which turns a row count into a compile-time one.
template <int Height = kPassRows, class Body>
BATON_INLINE void with_height(int height, Body body) {
    if (height == Height) return body.template operator()<Height>();
    if constexpr (Height > 1) with_height<Height - 1>(height, body);
}

}  // namespace baton::BATON_ISA
