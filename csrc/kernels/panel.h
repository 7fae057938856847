// The GEMM loop and epilogue shared by all weight formats. matrix.h describes the packing.
#pragma once

#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kPanelColumns = 2 * kLanes;

constexpr int kQuantizedStreams = 4;
constexpr int kSumsInFlight = 10;  // independent accumulators needed to keep a core's FMA units busy

// A GEMM with few rows is memory-bound. Zen 2 and 3 (AVX2) read fastest as several streams without prefetching, Zen 5
// (AVX-512) as one prefetched stream, and Intel's cores as several prefetched streams.
constexpr bool reads_several_streams(Tuning tuning) { return kLanes < 16 || tuning == Tuning::intel; }

template <Tuning For>
constexpr int panels_at_once(int rows, Codes format) {
    if (format >= Codes::uint4) return reads_several_streams(For) && rows <= kQuantizedPassRows ? kQuantizedStreams : 1;
    if (reads_several_streams(For) && 3 * rows <= kPassRows) return 6 * rows <= kPassRows ? 4 : 2;
    // A row count just above one pass would split into two short passes, each bound by FMA latency.
    return format != Codes::rotated_int8 && rows > kPassRows && rows < kSumsInFlight ? 2 : 1;
}

enum class Fetch {
    nothing,
    just_ahead,       // in each stream of a tile's only pass
    just_ahead_once,  // and past the outer caches, since no weight is read twice. That halves the rate of Intel's cores
    next_tile,        // each pass its share, a step at a time, so that memory is busy for as long as arithmetic is
};

template <Fetch What, int Streams>
BATON_INLINE void fetch_just_ahead(const void* reading) {
    const char* line = static_cast<const char*>(reading) + kJustAheadBytes / Streams;
    if constexpr (What == Fetch::just_ahead) __builtin_prefetch(line, 0, 3);
    if constexpr (What == Fetch::just_ahead_once) __builtin_prefetch(line, 0, 0);
}

BATON_INLINE void fetch_for_next_tile(const char* line) { __builtin_prefetch(line, 0, 2); }

// Calls `pass<rows, panels, fetch>(first_row, ahead, ahead_step_bytes)` for as few register tiles as cover the rows.
template <Tuning For, int MaxHeight, int Panels, class Pass>
BATON_INLINE void cover_rows(const LinearTile& tile, int steps, int step_bytes, Pass pass) {
    constexpr Fetch kJustAhead = For == Tuning::intel ? Fetch::just_ahead : Fetch::just_ahead_once;
    const int passes = divide_up(tile.rows, MaxHeight);
    const ptrdiff_t ahead_step_bytes = divide_up(Panels * step_bytes, passes);
    for (int index = 0; index < passes; index++) {
        const int first = tile.rows * index / passes, end = tile.rows * (index + 1) / passes;
        const char* ahead = static_cast<const char*>(tile.ahead) + index * ahead_step_bytes * steps;
        with_height<MaxHeight>(end - first, [&]<int Height>() {
            constexpr Fetch kFetch = 2 * Height < MaxHeight ? kJustAhead : Fetch::next_tile;
            pass.template operator()<Height, Panels, kFetch>(first, ahead, ahead_step_bytes);
        });
    }
}

template <Tuning For, Codes Format, class Pass>
BATON_INLINE void for_each_pass(const LinearTile& tile, int steps, int step_bytes, Pass pass) {
    constexpr int kHeight = Format == Codes::rotated_int8 ? kInt8PassRows : kPassRows;
    if (tile.panels == 1) return cover_rows<For, kHeight, 1>(tile, steps, step_bytes, pass);
    if constexpr (panels_at_once<For>(kPassRows + 1, Format) == 2) {
        if (tile.rows > kPassRows) return cover_rows<For, kHeight / 2, 2>(tile, steps, step_bytes, pass);
    }
    if constexpr (reads_several_streams(For)) {
        constexpr Fetch kFetch = For == Tuning::intel ? Fetch::just_ahead : Fetch::nothing;
        with_height<kPassRows / 3>(tile.rows, [&]<int Height>() {
            pass.template operator()<Height, panels_at_once<For>(Height, Format), kFetch>(
                0, static_cast<const char*>(tile.panel), step_bytes);
        });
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

// The epilogue, for one row of the tile's panel `p`: applies LoRA, the bias, the residual and the gate.
BATON_INLINE void store_sums(const LinearTile& tile, int row, int p, Vec low, Vec high) {
    const int column = p * tile.panel_step * kPanelColumns;
    if (const float* delta = tile.deltas ? tile.deltas[row] : nullptr) {
        low += load(delta + p * kPanelColumns);
        high += load(delta + p * kPanelColumns + kLanes);
    }
    if (tile.bias) {
        low += load(tile.bias + column);
        high += load(tile.bias + column + kLanes);
    }
    if (tile.add.data) {
        const float* add = tile.add.data + row * tile.add.stride + column;
        low += load(add);
        high += load(add + kLanes);
    }
    float* output = tile.output.data + row * tile.output.stride;
    if (tile.gated) {
        store(output + column / 2, activate(tile.activation, low) * high);
    } else {
        store(output + column, low);
        store(output + column + kLanes, high);
    }
}

template <int Height, int Width>
BATON_INLINE void store_pass(const LinearTile& shared, int first_row, const Vec (&sums)[Height][Width]) {
    const LinearTile tile = shared;  // or each store would make the compiler read its fields again
    BATON_UNROLL
    for (int p = 0; p < Width / 2; p++) {
        if (p > 0 && p >= tile.panels) break;
        BATON_UNROLL
        for (int r = 0; r < Height; r++) store_sums(tile, first_row + r, p, sums[r][2 * p], sums[r][2 * p + 1]);
    }
}

}  // namespace baton::BATON_ISA
