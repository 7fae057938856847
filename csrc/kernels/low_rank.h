// LoRA's expand step (lora_B): from a row's low-rank values to one panel's columns.
#pragma once

#include "panel.h"

namespace baton::BATON_ISA {

// Sums in input order, as `multiply_add` does, but each of the two vectors has inputs of its own.
template <int Height>
BATON_INLINE void expand_pass(const UpPanel& panel, Rows input, Rows output) {
    Vec sums[Height][2] = {};
    const float *low = input.data + panel.starts[0], *high = input.data + panel.starts[1];
    const uint16_t* weights = panel.weights;
    const int depth = panel.depth;
    for (int k = 0; k < depth; k++, weights += kPanelColumns) {
        __builtin_prefetch(weights + depth * kPanelColumns, 0, 2);  // the next panel
        const Vec columns[2] = {load(weights), load(weights + kLanes)};
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            sums[r][0] = fma(broadcast(low[r * input.stride + k]), columns[0], sums[r][0]);
            sums[r][1] = fma(broadcast(high[r * input.stride + k]), columns[1], sums[r][1]);
        }
    }
    BATON_UNROLL
    for (int r = 0; r < Height; r++) {
        store(output.data + r * output.stride, sums[r][0]);
        store(output.data + r * output.stride + kLanes, sums[r][1]);
    }
}

inline void expand(const UpPanel& panel, Rows input, int rows, Rows output) {
    constexpr int kHeight = 4;  // enough sums to hide the latency of fma
    for (int first = 0; first < rows; first += kHeight) {
        with_height<kHeight>(lesser(kHeight, rows - first), [&]<int Height>() BATON_INLINE_LAMBDA {
            expand_pass<Height>(panel, {input.data + first * input.stride, input.stride},
                                {output.data + first * output.stride, output.stride});
        });
    }
}

}  // namespace baton::BATON_ISA
