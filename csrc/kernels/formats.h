// How a weight matrix is stored. baton/ops/formats.py describes the quantized formats, and matrix.h their packing.
#pragma once

#include <cstdint>

namespace baton {

// What is stored for each weight. All kinds from `uint4` on are quantized in groups, and have factors.
enum class Codes { bfloat16, float16, rotated_int8, uint4, uint5, uint6, int8, table, small_table, fp8 };
constexpr int kCodeBits[] = {16, 16, 8, 4, 5, 6, 8, 4, 4, 8};

// What a GEMM multiplies its weights by.
enum class InputForm { floats, rotated_int8, int8_by_16, int8_by_32 };

enum class FactorRole { scale, zero, offset };
enum class FactorType { float32, float16, bfloat16, e4m3, e8m0, int8 };
constexpr int kFactorBytes[] = {4, 2, 2, 1, 1, 1};

// A number that 2^`span_bits` consecutive weights share.
struct Factor {
    FactorRole role;
    FactorType type;
    int span_bits;
};

constexpr int kMaxFactors = 4;
// A quantized panel is cut into blocks this deep, each with its own factors.
constexpr int kBlockDepth = 256;
constexpr int kSmallestGroup = 16;
// An int8 input group is its levels and three words.
constexpr int kInputGroupExtraFloats = 3;

// weight = scale * (level - zero) - offset. Each of the three is the product of the factors that have its role, and of
// the constant here. With no factor, the offset is 0.
struct WeightFormat {
    Codes codes;
    int group = 0;  // weights with the same scale, zero and offset: 16 or 32
    float scale = 1, zero = 0;
    int factor_count = 0;
    Factor factors[kMaxFactors] = {};
    int8_t levels[16] = {};  // by code, for `table` and `small_table`
};

}  // namespace baton
