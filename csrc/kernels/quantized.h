// The GEMM for weights that are quantized in groups: GGUF's types, AWQ, GPTQ, FP4 and FP8.
//
// Inputs are rounded to int8 in the same groups, but for FP8. A group's integer sum is exact, so every instruction set
// may take it in its own way. Groups are then added in order as floats, and a block's offsets after its groups.
#pragma once

#include "quantized_panel.h"

namespace baton::BATON_ISA {

// Where sums have 16 bits, a group's would overflow with unsigned codes of over 4 bits. It fits once they are centred
// on 0, so the sum starts from the centre's share, negated, and may wrap around on its way.
template <int Group>
struct InputGroup {
    static constexpr int kCentre = 512 / Group;

    int8_t levels[Group];
    float scale;
    float negated_sum;  // of the rounded inputs, which multiplies a group's offset
    int32_t start;
};

static_assert(sizeof(InputGroup<32>) == 32 + kInputGroupExtraFloats * sizeof(float));

template <int Group>
BATON_INLINE void quantize_group(const float* values, int count, InputGroup<Group>& group) {
    constexpr int kVectors = Group / kLanes;
    // As integers, magnitudes keep their order, and NaN is the largest. The scale then carries it into the result.
    const auto larger = [](Vec a, Vec b) BATON_INLINE_LAMBDA { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
    Vec x[kVectors], peak = broadcast(1e-20f), total{};
    BATON_UNROLL
    for (int v = 0; v < kVectors; v++) {
        x[v] = v * kLanes < count ? load_first(values + v * kLanes, count - v * kLanes) : Vec{};
        peak = larger(peak, Vec(Bits(x[v]) & 0x7fffffff));
    }
    const float largest = reduce(peak, larger);
    BATON_UNROLL
    for (int v = 0; v < kVectors; v++) {
        const Vec levels = nearest_whole(clamp(x[v] * (127 / largest), 127));
        store(group.levels + v * kLanes, levels);
        total += levels;
    }
    // The first and the second pair of each four inputs have a 16-bit sum each.
    if constexpr (kLanes > 8) total += swap_lanes<8>(total);
    if constexpr (kLanes > 4) total += swap_lanes<4>(total);
    total += swap_lanes<1>(total);
    const int low = total[0], high = total[2];
    group.scale = largest * (1.0f / 127);
    group.negated_sum = -(low + high) * group.scale;
    group.start = kHasShortSums ? uint16_t(-group.kCentre * low) | uint32_t(-group.kCentre * high) << 16
                                : -group.kCentre * (low + high);
}

template <int Group>
void quantize_groups(const float* input, int width, float* output) {
    InputGroup<Group>* group = reinterpret_cast<InputGroup<Group>*>(output);
    int first = 0;
    for (; first + Group <= width; first += Group) quantize_group(input + first, Group, *group++);
    if (first < width) quantize_group(input + first, width - first, *group);
}

// Prefetches at an even rate, so that memory is busy for as long as arithmetic is. A tile's panels are multiplied a
// block at a time, but fetched line by line in turn, which Zen 3 does faster.
struct Prefetcher {
    static constexpr int kLines = 4;

    const char* ahead;
    ptrdiff_t near_bytes, far_bytes;  // between the lines of one step
    ptrdiff_t step_bytes;

    template <int Steps>
    BATON_INLINE void advance() {
        BATON_UNROLL
        for (int step = 0; step < Steps; step++, ahead += step_bytes) {
            BATON_UNROLL
            for (int line = 0; line < kLines; line++)
                __builtin_prefetch(ahead + line % 2 * near_bytes + line / 2 * far_bytes, 0, 3);
        }
    }
};

constexpr int prefetch_steps(Codes codes, int group) {
    return divide_up(group / kSliceDepth * slice_bytes(codes), Prefetcher::kLines * kCacheLineBytes);
}

// One block for a few rows.
struct BlockPass {
    const Block* block;
    const int8_t* levels;  // by code, as the dot product takes them
    const Ints* unpacked;
    Rows input;
    Vec (*sums)[2];
    Prefetcher prefetcher;
};

// One step's weights for one half of the columns, as the dot product takes them.
template <Codes Kind>
BATON_INLINE Ints load_weights(const char* codes, const int8_t* levels, int step, int half) {
    const Ints found =
        load_codes<code_bits(Kind)>(codes + step / kSliceSteps * slice_bytes(Kind), step % kSliceSteps, half);
    if constexpr (Kind == Codes::table || Kind == Codes::small_table) return look_up(levels, found);
    return Kind == Codes::int8 ? found ^ int32_t(kWeightOffset * 0x01010101u) : found;
}

// For many rows, it pays to do that once for the block.
template <Codes Kind>
void unpack_weights(const char* codes, const int8_t* levels, int slices, Ints* weights) {
    for (int slice = 0; slice < slices; slice++, codes += slice_bytes(Kind)) {
        BATON_UNROLL
        for (int i = 0; i < 2 * kSliceSteps; i++) *weights++ = load_weights<Kind>(codes, levels, i / 2, i % 2);
    }
}

template <Codes Kind, int Group, int Height, bool IsUnpacked>
__attribute__((noinline)) void integer_pass(BlockPass& pass) {
    using Input = InputGroup<Group>;
    constexpr bool kIsSmall = Kind != Codes::int8 && Kind != Codes::table;
    static_assert(centre_of(Kind) == 0 || centre_of(Kind) == Input::kCentre);
    // How many times over the dot product's weights hold the centre.
    constexpr int kStarts = Kind == Codes::uint4 ? 0 : kIsSmall ? 1 : kWeightOffset / Input::kCentre;
    const Block& block = *pass.block;
    const int groups = block.groups;
    const int8_t* const levels = pass.levels;
    const char* codes = block.codes;
    const Ints* unpacked = pass.unpacked;
    Prefetcher prefetcher = pass.prefetcher;
    const Input* inputs[Height];
    Vec sums[Height][2];
    BATON_UNROLL
    for (int r = 0; r < Height; r++) {
        inputs[r] = reinterpret_cast<const Input*>(pass.input.data + r * pass.input.stride);
        sums[r][0] = pass.sums[r][0], sums[r][1] = pass.sums[r][1];
    }

    for (int g = 0; g < groups;
         g++, codes += Group / kSliceDepth * slice_bytes(Kind), unpacked += 2 * Group / kLaneDepth) {
        prefetcher.advance<prefetch_steps(Kind, Group)>();
        Ints dots[Height][2];
        BATON_UNROLL
        for (int r = 0; r < Height; r++) dots[r][0] = dots[r][1] = (Ints{} + inputs[r][g].start) * kStarts;
        BATON_UNROLL
        for (int step = 0; step < Group / kLaneDepth; step++) {
            Ints weights[2];
            BATON_UNROLL
            for (int v = 0; v < 2; v++) {
                weights[v] = IsUnpacked ? unpacked[2 * step + v] : load_weights<Kind>(codes, levels, step, v);
            }
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                int32_t four;
                __builtin_memcpy(&four, inputs[r][g].levels + step * kLaneDepth, sizeof four);
                BATON_UNROLL
                for (int v = 0; v < 2; v++) {
                    dots[r][v] = kIsSmall ? dot_small(dots[r][v], weights[v], Ints{} + four)
                                          : dot_bytes(dots[r][v], weights[v], Ints{} + four);
                }
            }
        }
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            BATON_UNROLL
            for (int v = 0; v < 2; v++) {
                const Vec dot = to_floats(kIsSmall ? add_short_sums(dots[r][v]) : dots[r][v]);
                sums[r][v] = fma(dot, block.scales[g][v] * inputs[r][g].scale, sums[r][v]);
            }
        }
    }
    pass.prefetcher.ahead = prefetcher.ahead;
    for (int g = 0; block.has_offsets && g < groups; g++) {
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            BATON_UNROLL
            for (int v = 0; v < 2; v++) {
                sums[r][v] = fma(block.offsets[g][v], broadcast(inputs[r][g].negated_sum), sums[r][v]);
            }
        }
    }
    BATON_UNROLL
    for (int r = 0; r < Height; r++) pass.sums[r][0] = sums[r][0], pass.sums[r][1] = sums[r][1];
}

template <int Group, int Height>
__attribute__((noinline)) void fp8_pass(BlockPass& pass) {
    const Block& block = *pass.block;
    const char* codes = block.codes;
    for (int g = 0; g < block.groups; g++) {
        pass.prefetcher.advance<prefetch_steps(Codes::fp8, Group)>();
        Vec dots[Height][2] = {};
        const Rows input{pass.input.data + g * Group, pass.input.stride};
        multiply_add(dots, input, lesser(Group, block.depth - g * Group), [&](int) BATON_INLINE_LAMBDA {
            codes += kLanes;
            return load_numbers<FactorType::e4m3>(codes - kLanes);
        });
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            BATON_UNROLL
            for (int v = 0; v < 2; v++) pass.sums[r][v] = fma(dots[r][v], block.scales[g][v], pass.sums[r][v]);
        }
    }
}

// A format's kernel for each number of rows.
struct QuantizedKernel {
    int max_rows;
    int input_block_floats;
    void (*passes[kMaxPassRows])(BlockPass&);
    decltype(&unpack_weights<Codes::uint4>) unpack = nullptr;
    void (*unpacked_pass)(BlockPass&) = nullptr;  // of `max_rows` rows
};

template <Codes Kind, int Group, int... Index>
constexpr QuantizedKernel make_kernel(std::integer_sequence<int, Index...>) {
    if constexpr (Kind == Codes::fp8) {
        return {sizeof...(Index), kBlockDepth, {fp8_pass<Group, Index + 1>...}};
    } else {
        constexpr int kFloats = kBlockDepth / Group * sizeof(InputGroup<Group>) / sizeof(float);
        constexpr int kRows = sizeof...(Index);
        QuantizedKernel kernel{kRows, kFloats, {integer_pass<Kind, Group, Index + 1, false>...}};
        if constexpr (Kind != Codes::int8) {
            kernel.unpack = unpack_weights<Kind>, kernel.unpacked_pass = integer_pass<Kind, Group, kRows, true>;
        }
        return kernel;
    }
}

template <Codes Kind, int Group>
constexpr QuantizedKernel kQuantizedKernel = make_kernel<Kind, Group>(
    std::make_integer_sequence<int, Kind == Codes::fp8 ? lesser(6, kPassRows) : kQuantizedPassRows>());

// `Matrix` refuses the pairs of codes and group that are not here.
inline const QuantizedKernel& kernel_for(const WeightFormat& format) {
    const bool is_16 = format.group == 16;
    switch (format.codes) {
        case Codes::uint4:
            return is_16 ? kQuantizedKernel<Codes::uint4, 16> : kQuantizedKernel<Codes::uint4, 32>;
        case Codes::uint5:
            return kQuantizedKernel<Codes::uint5, 32>;
        case Codes::uint6:
            return kQuantizedKernel<Codes::uint6, 16>;
        case Codes::int8:
            return kQuantizedKernel<Codes::int8, 32>;
        case Codes::table:
            return is_16 ? kQuantizedKernel<Codes::table, 16> : kQuantizedKernel<Codes::table, 32>;
        case Codes::small_table:
            return is_16 ? kQuantizedKernel<Codes::small_table, 16> : kQuantizedKernel<Codes::small_table, 32>;
        default:
            return kQuantizedKernel<Codes::fp8, 32>;
    }
}

// Each block's factors are multiplied out once, for all rows.
inline void linear_quantized(const LinearTile& tile) {
    const WeightFormat& format = tile.format;
    const QuantizedKernel& kernel = kernel_for(format);
    const int rows = tile.rows, passes = divide_up(rows, kernel.max_rows);
    int8_t levels[16];
    for (int code = 0; code < 16; code++) {
        levels[code] = format.levels[code] + (format.codes == Codes::small_table ? 512 / format.group : kWeightOffset);
    }
    Vec sums[kMaxBlockRows][2];  // by panel, and then by row
    for (int index = 0; index < tile.panels * rows; index++) sums[index][0] = sums[index][1] = Vec{};

    // Unpacked weights serve whole passes, and a last pass takes what is left. Otherwise the passes are nearly equal.
    const bool unpacks = kernel.unpack && rows >= (format.codes == Codes::uint4 ? 24 : 12);
    const int height = unpacks ? rows - (passes - 1) * kernel.max_rows : rows / passes;
    const int taller_height = unpacks ? kernel.max_rows : height + 1,
              taller_passes = unpacks ? passes - 1 : rows % passes;
    Ints unpacked[2 * kBlockDepth / kLaneDepth];
    const char* start = static_cast<const char*>(tile.panel);
    Rows input = tile.input;
    constexpr int kStepsForFactors = 3;
    const ptrdiff_t stream_bytes = tile.panel_step * tile.panel_bytes;
    const ptrdiff_t near_bytes = tile.panels > 1 ? stream_bytes : kCacheLineBytes;
    BlockPass pass{{}, levels, unpacked,
                   {}, {},     {{}, near_bytes, tile.panels == 2 ? kCacheLineBytes : 2 * near_bytes, 0}};
    for (int first = 0; first < tile.depth;) {
        Block block(format, lesser(kBlockDepth, tile.depth - first));
        const int steps = kStepsForFactors + passes * block.groups * prefetch_steps(format.codes, format.group);
        pass.prefetcher.step_bytes = divide_up(block.size_bytes, tile.panels * steps);
        for (; first + block.depth <= tile.depth; first += block.depth, start += block.size_bytes) {
            pass.prefetcher.ahead = start + block.size_bytes;
            pass.block = &block, pass.sums = sums;
            for (int p = 0; p < tile.panels; p++) {
                pass.prefetcher.advance<kStepsForFactors>();
                block.read(start + p * stream_bytes);
                if (unpacks) kernel.unpack(block.codes, levels, block.groups * format.group / kSliceDepth, unpacked);
                pass.input = input;
                for (int index = 0; index < passes; index++) {
                    const int own_height = index < taller_passes ? taller_height : height;
                    (unpacks && own_height == kernel.max_rows ? kernel.unpacked_pass
                                                              : kernel.passes[own_height - 1])(pass);
                    pass.sums += own_height, pass.input.data += own_height * input.stride;
                }
            }
            input.data += kernel.input_block_floats;
        }
    }
    for (int p = 0; p < tile.panels; p++) {
        for (int row = 0; row < rows; row++) store_sums(tile, row, p, sums[p * rows + row][0], sums[p * rows + row][1]);
    }
}

}  // namespace baton::BATON_ISA
