// What the products with a panel share, whatever the format of its weights. matrix.h describes the packing.
#pragma once

#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kPanelColumns = 2 * kLanes;

// Calls `pass<rows>(first_row, ahead, ahead_step_bytes)` for as few register tiles as cover the rows. Each is to
// fetch its share of the next panel, a step at a time, so that memory is busy for as long as arithmetic is.
template <int MaxHeight, class Pass>
BATON_INLINE void for_each_pass(const LinearTile& tile, int steps, int step_bytes, Pass pass) {
    const int passes = divide_up(tile.rows, MaxHeight);
    const ptrdiff_t ahead_step_bytes = divide_up(step_bytes, passes);
    for (int index = 0; index < passes; index++) {
        const int first = tile.rows * index / passes, end = tile.rows * (index + 1) / passes;
        const char* ahead = static_cast<const char*>(tile.ahead) + index * ahead_step_bytes * steps;
        with_height<MaxHeight>(end - first,
                               [&]<int Height>() { pass.template operator()<Height>(first, ahead, ahead_step_bytes); });
    }
}

// So few rows are a tile's only pass, and wait for nothing but memory. They do best to fetch just ahead of their
// reading, past the outer caches, since no weight is read twice.
template <int Height, int MaxHeight>
BATON_INLINE void fetch_line(const void* reading, const char* ahead) {
    if constexpr (2 * Height < MaxHeight) {
        __builtin_prefetch(static_cast<const char*>(reading) + kJustAheadBytes, 0, 0);
    } else {
        __builtin_prefetch(ahead, 0, 2);
    }
}

// Applies the bias, the residual and the gate while the sums are still in registers.
template <int Height>
BATON_INLINE void store_pass(const LinearTile& tile, int first_row, const Vec (&sums)[Height][2]) {
    BATON_UNROLL
    for (int r = 0; r < Height; r++) {
        Vec low = sums[r][0], high = sums[r][1];
        if (tile.bias) {
            low += load(tile.bias);
            high += load(tile.bias + kLanes);
        }
        if (tile.add.data) {
            const float* add = tile.add.data + (first_row + r) * tile.add.stride;
            low += load(add);
            high += load(add + kLanes);
        }
        float* output = tile.output.data + (first_row + r) * tile.output.stride;
        if (tile.gated) {
            store(output, activate(tile.activation, low) * high);
        } else {
            store(output, low);
            store(output + kLanes, high);
        }
    }
}

}  // namespace baton::BATON_ISA
