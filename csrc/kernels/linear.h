// Rows times a panel of 16-bit weights.
#pragma once

#include "panel.h"

namespace baton::BATON_ISA {

template <WeightFormat Format>
BATON_INLINE void load_panel_row(const uint16_t* weights, Vec* columns) {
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

template <WeightFormat Format, int Height, int Panels>
__attribute__((noinline)) void linear_pass(const LinearTile& tile, int first_row, const char* ahead,
                                           ptrdiff_t ahead_step_bytes) {
    Vec sums[Height][2 * Panels] = {};
    const uint16_t* weights[Panels];
    locate_panels(tile, tile.depth * kPanelColumns, weights);
    const Rows input{tile.input.data + first_row * tile.input.stride, tile.input.stride};
    multiply_add(sums, input, tile.depth, [&](Vec(&columns)[2 * Panels]) BATON_INLINE_LAMBDA {
        BATON_UNROLL
        for (int p = 0; p < Panels; p++) {
            if constexpr (Panels == 1) fetch_line<Height, kPassRows>(weights[p], ahead);
            load_panel_row<Format>(weights[p], columns + 2 * p);
            weights[p] += kPanelColumns;
        }
        ahead += ahead_step_bytes;
    });
    store_pass(tile, first_row, sums);
}

template <WeightFormat Format>
void linear_16(const LinearTile& tile) {
    for_each_pass<kPassRows>(
        tile, tile.depth, kPanelColumns * sizeof(uint16_t),
        [&]<int Height, int Panels>(auto... pass) { linear_pass<Format, Height, Panels>(tile, pass...); });
}

}  // namespace baton::BATON_ISA
