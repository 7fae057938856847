// The GEMM microkernel (register tile) behind linear layers, attention scores and attention values.
#pragma once

#include "vector.h"

namespace baton::BATON_ISA {

// sums[r][v] += left[r][k] * right(k)[v], for k = 0, 1, ... in order. Rows never mix, so results are identical for any
// `Height` and `Width`. Each k calls `next_right(v)` for v = 0, 1, ... in order.
template <int Height, int Width, class NextRight>
BATON_INLINE void multiply_add(Vec (&sums)[Height][Width], Rows left, int depth, NextRight next_right) {
    // One pointer serves four rows. Left to itself the compiler keeps one a row, and runs out of registers.
    constexpr int kPointers = divide_up(Height, 4);
    const float* pointers[kPointers];
    BATON_UNROLL
    for (int p = 0; p < kPointers; p++) pointers[p] = left.data + 4 * p * left.stride;

    for (int k = 0; k < depth; k++) {
        const auto left_at = [&](int r) BATON_INLINE_LAMBDA { return broadcast(pointers[r / 4][r % 4 * left.stride]); };
        // Only the shorter side is held in registers, which leaves the most for sums.
        if constexpr (Width <= Height) {
            Vec rights[Width];
            BATON_UNROLL
            for (int v = 0; v < Width; v++) rights[v] = next_right(v);
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                const Vec x = left_at(r);
                BATON_UNROLL
                for (int v = 0; v < Width; v++) sums[r][v] = fma(x, rights[v], sums[r][v]);
            }
        } else {
            Vec lefts[Height];
            BATON_UNROLL
            for (int r = 0; r < Height; r++) lefts[r] = left_at(r);
            BATON_UNROLL
            for (int v = 0; v < Width; v++) {
                const Vec right = next_right(v);
                BATON_UNROLL
                for (int r = 0; r < Height; r++) sums[r][v] = fma(lefts[r], right, sums[r][v]);
            }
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
