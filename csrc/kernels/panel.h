// What the products with a panel share, whatever the format of its weights. matrix.h describes the packing.
#pragma once

#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kPanelColumns = 2 * kLanes;

// A few rows wait for nothing but memory, and a core reads several streams faster than it reads one.
constexpr int panels_at_once(int rows) { return 6 * rows <= kPassRows ? 4 : 3 * rows <= kPassRows ? 2 : 1; }

// Calls `pass<rows, panels>(first_row, ahead, ahead_step_bytes)` for as few register tiles as cover the rows. Each is
// to fetch its share of the next panel, a step at a time, so that memory is busy for as long as arithmetic is.
template <int MaxHeight, class Pass>
BATON_INLINE void for_each_pass(const LinearTile& tile, int steps, int step_bytes, Pass pass) {
    if (tile.panels > 1) {
        return with_height<kPassRows / 3>(tile.rows, [&]<int Height>() {
            pass.template operator()<Height, panels_at_once(Height)>(0, static_cast<const char*>(tile.panel),
                                                                     step_bytes);
        });
    }
    const int passes = divide_up(tile.rows, MaxHeight);
    const ptrdiff_t ahead_step_bytes = divide_up(step_bytes, passes);
    for (int index = 0; index < passes; index++) {
        const int first = tile.rows * index / passes, end = tile.rows * (index + 1) / passes;
        const char* ahead = static_cast<const char*>(tile.ahead) + index * ahead_step_bytes * steps;
        with_height<MaxHeight>(
            end - first, [&]<int Height>() { pass.template operator()<Height, 1>(first, ahead, ahead_step_bytes); });
    }
}

// A tile that has fewer panels than `Panels` reads its last one again.
template <class Step, int Panels>
BATON_INLINE void locate_panels(const LinearTile& tile, ptrdiff_t panel_steps, const Step* (&starts)[Panels]) {
    BATON_UNROLL
    for (int p = 0; p < Panels; p++) {
        starts[p] = static_cast<const Step*>(tile.panel) + lesser(p, tile.panels - 1) * tile.panel_step * panel_steps;
    }
}

// So few rows are a tile's only pass. With one panel they do best to fetch just ahead of their reading, past the outer
// caches, since no weight is read twice. Several panels are left to the processor, which then does better unaided.
template <int Height, int MaxHeight>
BATON_INLINE void fetch_line(const void* reading, const char* ahead) {
    if constexpr (2 * Height < MaxHeight) {
        __builtin_prefetch(static_cast<const char*>(reading) + kJustAheadBytes, 0, 0);
    } else {
        __builtin_prefetch(ahead, 0, 2);
    }
}

// Applies an adapter, the bias, the residual and the gate while the sums are still in registers.
template <int Height, int Width>
BATON_INLINE void store_pass(const LinearTile& tile, int first_row, const Vec (&sums)[Height][Width]) {
    const float* const* deltas = tile.deltas;
    BATON_UNROLL
    for (int p = 0; p < Width / 2; p++) {
        if (p > 0 && p >= tile.panels) break;
        const int column = p * tile.panel_step * kPanelColumns;
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            Vec low = sums[r][2 * p], high = sums[r][2 * p + 1];
            if (const float* delta = deltas ? deltas[first_row + r] : nullptr) {
                low += load(delta + p * kPanelColumns);
                high += load(delta + p * kPanelColumns + kLanes);
            }
            if (tile.bias) {
                low += load(tile.bias + column);
                high += load(tile.bias + column + kLanes);
            }
            if (tile.add.data) {
                const float* add = tile.add.data + (first_row + r) * tile.add.stride + column;
                low += load(add);
                high += load(add + kLanes);
            }
            float* output = tile.output.data + (first_row + r) * tile.output.stride;
            if (tile.gated) {
                store(output + column / 2, activate(tile.activation, low) * high);
            } else {
                store(output + column, low);
                store(output + column + kLanes, high);
            }
        }
    }
}

}  // namespace baton::BATON_ISA
