// The Hadamard transform of a block of 32 values, which spreads an outlier over its block before rounding.
#pragma once

#include "vector.h"

namespace baton::BATON_ISA {

constexpr int kBlockVectors = kInt8Block / kLanes;

// Applied twice, it multiplies by 32.
template <int Distance = 1>
BATON_INLINE void hadamard(Vec (&x)[kBlockVectors]) {
    BATON_UNROLL
    for (int v = 0; v < kBlockVectors; v++) {
        if constexpr (Distance < kLanes) {
            Vec signs;
            BATON_UNROLL
            for (int lane = 0; lane < kLanes; lane++) signs[lane] = lane & Distance ? -1 : 1;
            x[v] = fma(x[v], signs, swap_lanes<Distance>(x[v]));
        } else if (const int partner = v ^ Distance / kLanes; v < partner) {
            const Vec a = x[v], b = x[partner];
            x[v] = a + b, x[partner] = a - b;
        }
    }
    if constexpr (2 * Distance < kInt8Block) hadamard<2 * Distance>(x);
}

}  // namespace baton::BATON_ISA
