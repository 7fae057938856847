// The GEMM kernel for a panel of 16-bit weights.
#pragma once

#include "panel.h"

namespace baton::BATON_ISA {

// One of the two vectors in a row of a panel.
template <Codes Format, bool LacksRegister>
BATON_INLINE Vec load_columns(const uint16_t* weights, bool is_second) {
    if constexpr (Format == Codes::float16) return load(weights + is_second * kLanes);
    Bits pairs;
    __builtin_memcpy(&pairs, weights, sizeof pairs);
    if (!is_second) return Vec(pairs << 16);
    // The mask is then read from memory. Left to itself, the compiler may keep a sum there, which is far slower.
    static const volatile Bits kHighHalves = Bits{} + 0xffff0000;
    return Vec(LacksRegister ? pairs & Bits(kHighHalves) : pairs & 0xffff0000);
}

template <Codes Format, int Height, int Panels, Fetch What>
__attribute__((noinline)) void linear_pass(const LinearTile& tile, int first_row, const char* ahead,
                                           ptrdiff_t ahead_step_bytes) {
    Vec sums[Height][2 * Panels] = {};
    const uint16_t* weights[Panels];
    locate_panels(tile, tile.depth * kPanelColumns, weights);
    const Rows input{tile.input.data + first_row * tile.input.stride, tile.input.stride};
    multiply_add(sums, input, tile.depth, [&](int v) BATON_INLINE_LAMBDA {
        if (v == 0 && What == Fetch::next_tile) {
            fetch_for_next_tile(ahead);
            ahead += ahead_step_bytes;
        }
        if (v % 2 == 0) fetch_just_ahead<What, Panels>(weights[v / 2]);
        // AVX2's 16 registers hold that tile's 12 sums, its 3 inputs and these columns.
        const Vec columns = load_columns < Format, kLanes == 8 && Height == 3 && Panels == 2 > (weights[v / 2], v % 2);
        if (v % 2) weights[v / 2] += kPanelColumns;
        return columns;
    });
    store_pass(tile, first_row, sums);
}

template <Tuning For, Codes Format>
void linear_16(const LinearTile& tile) {
    for_each_pass<For, Format>(tile, tile.depth, kPanelColumns * sizeof(uint16_t),
                               [&]<int Height, int Panels, Fetch What>(auto... pass) {
                                   linear_pass<Format, Height, Panels, What>(tile, pass...);
                               });
}

}  // namespace baton::BATON_ISA
