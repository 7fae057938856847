// Rows times a panel of 16-bit weights. matrix.h describes the packing.
#pragma once

#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kPanelColumns = 2 * kLanes;

template <WeightFormat Format>
BATON_INLINE void load_panel_row(const uint16_t* weights, Vec (&columns)[2]) {
    if constexpr (Format == WeightFormat::bfloat16) {
        Bits pairs;
        __builtin_memcpy(&pairs, weights, sizeof pairs);
        columns[0] = Vec(pairs << 16);
        columns[1] = Vec(pairs & 0xffff0000);
    } else {
        columns[0] = load(weights);
        columns[1] = load(weights + kLanes);
    }
}

template <WeightFormat Format, int Height>
__attribute__((noinline)) void linear_pass(const LinearTile& tile, int first_row, const char* ahead,
                                           ptrdiff_t ahead_step_bytes) {
    Vec sums[Height][2] = {};
    const uint16_t* weights = tile.panel;
    const Rows input{tile.input.data + first_row * tile.input.stride, tile.input.stride};
    multiply_add(sums, input, tile.depth, [&](Vec(&columns)[2]) BATON_INLINE_LAMBDA {
        __builtin_prefetch(ahead, 0, 2);
        ahead += ahead_step_bytes;
        load_panel_row<Format>(weights, columns);
        weights += kPanelColumns;
    });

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
            store(output, silu(low) * high);
        } else {
            store(output, low);
            store(output + kLanes, high);
        }
    }
}

inline void linear(const LinearTile& tile) {
    // Each pass fetches its share of the next panel, so that memory is busy for as long as arithmetic is.
    const int passes = divide_up(tile.rows, kPassRows);
    const ptrdiff_t step_bytes = divide_up(kPanelColumns * sizeof(uint16_t), passes);
    for (int pass = 0; pass < passes; pass++) {
        const int first = tile.rows * pass / passes, end = tile.rows * (pass + 1) / passes;
        const char* ahead = static_cast<const char*>(tile.ahead) + pass * step_bytes * tile.depth;
        with_height(end - first, [&]<int Height>() {
            if (tile.format == WeightFormat::bfloat16) {
                linear_pass<WeightFormat::bfloat16, Height>(tile, first, ahead, step_bytes);
            } else {
                linear_pass<WeightFormat::float16, Height>(tile, first, ahead, step_bytes);
            }
        });
    }
}

}  // namespace baton::BATON_ISA
