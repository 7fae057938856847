// The GEMM of `--quantization int8` (W8A8). Weights and activations each have one scale per block of 32 inputs.
//
// Both first go through a Hadamard transform, which preserves their dot product up to a factor of 32. It spreads
// activation outliers over their block, where they would otherwise leave the other values only a few levels.
//
// A block's integer sum is exact, and blocks are added in order, so a row's bits depend on that row alone.
#pragma once

#include "hadamard.h"
#include "panel.h"

namespace baton::BATON_ISA {

constexpr int kLaneLevels = sizeof(int32_t) / sizeof(Level);  // that one lane of `dot` multiplies
constexpr int kBlockDots = kInt8Block / kLaneLevels;

// A block of a panel. Its levels have `kWeightOffset` added.
struct WeightBlock {
    int8_t levels[kBlockDots][kPanelColumns][kLaneLevels];
    uint16_t scales[kPanelColumns];  // float16
};

struct InputBlock {
    Level levels[kInt8Block];
    float scale;
    int32_t start;  // what the sum must start from to cancel `kWeightOffset`
};

static_assert(sizeof(WeightBlock) == kPanelColumns * kInt8WeightBlockBytes);
static_assert(sizeof(InputBlock) <= kInt8InputBlockFloats * sizeof(float));

// Weights are rounded once, so it pays to try several scales. Errors are summed as whole numbers, which makes the
// choice the same in every instruction set.
BATON_INLINE float best_top_level(const Vec (&x)[kBlockVectors], float largest) {
    float best_level = 127, least_error = kInfinity;
    for (float level = 127; level > 119; level -= 0.5f) {
        Vec errors{};
        BATON_UNROLL
        for (int v = 0; v < kBlockVectors; v++) {
            const Vec scaled = x[v] * (level / largest), miss = scaled - nearest_whole(scaled);
            errors += nearest_whole(miss * miss * 4096.0f);
        }
        const float error = sum_lanes(errors) / (level * level);
        if (error < least_error) least_error = error, best_level = level;
    }
    return best_level;
}

// `count` may be less than a block, and zeros then fill it.
template <bool IsWeight = false>
BATON_INLINE void quantize_block(const float* values, int count, InputBlock& block) {
    using Levels = Level __attribute__((vector_size(kLanes * sizeof(Level))));
    Vec x[kBlockVectors], peak = broadcast(1e-20f), total{};
    BATON_UNROLL
    for (int v = 0; v < kBlockVectors; v++) {
        x[v] = v * kLanes < count ? load_first(values + v * kLanes, count - v * kLanes) : Vec{};
    }
    hadamard(x);
    BATON_UNROLL
    for (int v = 0; v < kBlockVectors; v++) peak = max(max(x[v], -x[v]), peak);
    const float largest = max_lanes(peak), top_level = IsWeight ? best_top_level(x, largest) : 127;
    BATON_UNROLL
    for (int v = 0; v < kBlockVectors; v++) {
        const Vec levels = nearest_whole(clamp(x[v] * (top_level / largest), 127));
        const Levels narrow = __builtin_convertvector(__builtin_convertvector(levels, Ints), Levels);
        __builtin_memcpy(block.levels + v * kLanes, &narrow, sizeof narrow);
        total += levels;
    }
    block.scale = largest * (1 / top_level) * (IsWeight ? 1 : 1.0f / kInt8Block);
    // Levels cannot hold a NaN, so the scale carries it. The first value is now the sum of the whole block.
    if (!IsWeight) block.scale += x[0][0] * 0;
    block.start = -kWeightOffset * int(sum_lanes(total));
}

inline void quantize_rotated(const float* input, int width, float* output) {
    InputBlock* block = reinterpret_cast<InputBlock*>(output);
    int first = 0;
    for (; first + kInt8Block <= width; first += kInt8Block) quantize_block(input + first, kInt8Block, *block++);
    if (first < width) quantize_block(input + first, width - first, *block);
}

inline void pack_int8(const float* weights, int depth, void* panel, int column) {
    WeightBlock* block = static_cast<WeightBlock*>(panel);
    for (int first = 0; first < depth; first += kInt8Block, block++) {
        InputBlock quantized;
        quantize_block<true>(weights + first, depth - first, quantized);
        for (int k = 0; k < kInt8Block; k++) {
            block->levels[k / kLaneLevels][column][k % kLaneLevels] = quantized.levels[k] ^ kWeightOffset;
        }
        uint16_t scale[kLanes];
        store(scale, clamp(broadcast(quantized.scale), 65504));
        block->scales[column] = scale[0];
    }
}

inline void widen_int8(const void* panel, int column, int depth, float* output) {
    const WeightBlock* block = static_cast<const WeightBlock*>(panel);
    for (int first = 0; first < depth; first += kInt8Block, block++) {
        const float scale = load(block->scales + column / kLanes * kLanes)[column % kLanes];
        Vec x[kBlockVectors];
        for (int k = 0; k < kInt8Block; k++) {
            const int8_t level = block->levels[k / kLaneLevels][column][k % kLaneLevels] ^ kWeightOffset;
            x[k / kLanes][k % kLanes] = level * (scale / kInt8Block);
        }
        hadamard(x);
        __builtin_memcpy(output + first, x, lesser(kInt8Block, depth - first) * sizeof(float));
    }
}

template <int Height, int Panels, Fetch What>
__attribute__((noinline)) void int8_pass(const LinearTile& tile, int first_row, const char* ahead,
                                         ptrdiff_t ahead_step_bytes) {
    constexpr int kWidth = 2 * Panels;
    const int blocks = divide_up(tile.depth, kInt8Block);
    Vec sums[Height][kWidth] = {};
    const WeightBlock* weights[Panels];
    locate_panels(tile, blocks, weights);
    const InputBlock* inputs[Height];
    BATON_UNROLL
    for (int r = 0; r < Height; r++) {
        inputs[r] = reinterpret_cast<const InputBlock*>(tile.input.data + (first_row + r) * tile.input.stride);
    }

    for (int b = 0; b < blocks; b++) {
        for (int done = 0; What != Fetch::nothing && done < ahead_step_bytes; done += kCacheLineBytes) {
            if constexpr (What == Fetch::next_tile) fetch_for_next_tile(ahead + done);
            BATON_UNROLL
            for (int p = 0; p < Panels; p++) {
                fetch_just_ahead<What, Panels>(reinterpret_cast<const char*>(weights[p] + b) + done);
            }
        }
        ahead += ahead_step_bytes;
        Ints dots[Height][kWidth];
        BATON_UNROLL
        for (int i = 0; i < Height * kWidth; i++) {
            dots[i / kWidth][i % kWidth] = Ints{} + (kWeightOffset ? inputs[i / kWidth][b].start : 0);
        }
        BATON_UNROLL
        for (int d = 0; d < kBlockDots; d++) {
            Ints columns[kWidth];
            BATON_UNROLL
            for (int v = 0; v < kWidth; v++) columns[v] = load(&weights[v / 2][b].levels[d][v % 2 * kLanes][0]);
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                int32_t lane;
                __builtin_memcpy(&lane, inputs[r][b].levels + d * kLaneLevels, sizeof lane);
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) dots[r][v] = dot(dots[r][v], columns[v], Ints{} + lane);
            }
        }
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            const Vec scales = load(weights[v / 2][b].scales + v % 2 * kLanes);
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                sums[r][v] = fma(__builtin_convertvector(dots[r][v], Vec), scales * inputs[r][b].scale, sums[r][v]);
            }
        }
    }
    store_pass(tile, first_row, sums);
}

template <Tuning For>
void linear_int8(const LinearTile& tile) {
    const int blocks = divide_up(tile.depth, kInt8Block);
    for_each_pass<For, Codes::rotated_int8>(
        tile, blocks, sizeof(WeightBlock),
        [&]<int Height, int Panels, Fetch What>(auto... pass) { int8_pass<Height, Panels, What>(tile, pass...); });
}

}  // namespace baton::BATON_ISA
