#include "matrix.h"

#include <algorithm>

namespace baton {

namespace {

size_t factor_bytes(const Factor& factor, int depth) {
    return size_t(divide_up(depth, 1 << factor.span_bits)) * kFactorBytes[int(factor.type)];
}

}  // namespace

void check_format(const WeightFormat& format) {
    if (format.codes < Codes::uint4) return require(format.factor_count == 0, "only grouped codes have factors");
    const bool has_16 = format.codes != Codes::uint5 && format.codes != Codes::int8 && format.codes != Codes::fp8;
    require(format.group == 16 ? has_16 : format.group == 32 && format.codes != Codes::uint6,
            "no kernel has these codes in groups of this size");
    const std::span factors(format.factors, format.factor_count);
    for (const Factor& factor : factors) {
        require(format.group <= 1 << factor.span_bits && 1 << factor.span_bits <= kBlockDepth,
                "a factor spans less than a group, or more than a block");
        const auto is_rival = [&](const Factor& other) {
            return other.role == factor.role &&
                   (1 << other.span_bits == kBlockDepth) == (1 << factor.span_bits == kBlockDepth);
        };
        require(std::ranges::count_if(factors, is_rival) == 1, "a role has at most a block's factor and a finer one");
        require(format.codes != Codes::fp8 || factor.role == FactorRole::scale, "FP8 has only scales");
    }
    require(!factors.empty() && factors[0].role == FactorRole::scale, "a format's first factor must be a scale");
    const auto is_small = [](int level) { return -16 <= level && level <= 16; };
    require(format.codes != Codes::small_table || std::ranges::all_of(format.levels, is_small),
            "small_table's levels are too large");
}

size_t column_bytes(const WeightFormat& format, int depth) {
    if (format.codes == Codes::rotated_int8) return size_t(divide_up(depth, kInt8Block)) * kInt8WeightBlockBytes;
    size_t bytes = size_t(round_up(depth, std::max(format.group, 1))) * kCodeBits[int(format.codes)] / 8;
    for (const Factor& factor : std::span(format.factors, format.factor_count)) bytes += factor_bytes(factor, depth);
    return bytes;
}

InputForm input_form(const WeightFormat& format) {
    if (format.codes == Codes::rotated_int8) return InputForm::rotated_int8;
    if (format.codes < Codes::uint4 || format.codes == Codes::fp8) return InputForm::floats;
    return format.group == 16 ? InputForm::int8_by_16 : InputForm::int8_by_32;
}

int input_floats(InputForm form, int width) {
    if (form == InputForm::floats) return width;
    if (form == InputForm::rotated_int8) return divide_up(width, kInt8Block) * kInt8InputBlockFloats;
    const int group = form == InputForm::int8_by_16 ? 16 : 32;
    return divide_up(width, group) * (group / sizeof(float) + kInputGroupExtraFloats);
}

uint16_t* Matrix::column(int index) const {
    const int slot = index % panel_columns();
    const int place = format.codes == Codes::bfloat16 ? slot % lanes * 2 + slot / lanes : slot;
    return reinterpret_cast<uint16_t*>(panel(index / panel_columns())) + place;
}

void Matrix::read_column(const Kernels& kernels, int index, float* output) const {
    if (format.codes < Codes::rotated_int8) {
        kernels.widen(format.codes, column(index), panel_columns(), depth, output);
    } else if (format.codes == Codes::rotated_int8) {
        kernels.widen_int8(panel(index / panel_columns()), index % panel_columns(), depth, output);
    } else {
        kernels.widen_quantized(format, panel(index / panel_columns()), index % panel_columns(), depth, output);
    }
}

void Matrix::pack(const Kernels& kernels, std::span<const uint8_t> source,
                  std::span<const std::span<const uint8_t>> factors, std::span<const int32_t> columns) const {
    const bool is_16 = format.codes < Codes::rotated_int8, is_rotated = format.codes == Codes::rotated_int8;
    const size_t row_bytes = size_t(depth) * (is_16 ? 2 : is_rotated ? sizeof(float) : 1);
    require(source.size() == columns.size() * row_bytes && int(factors.size()) == format.factor_count,
            "pack: the shapes do not agree");
    size_t strides[kMaxFactors];
    for (int f = 0; f < format.factor_count; f++) {
        strides[f] = factor_bytes(format.factors[f], depth);
        require(factors[f].size() == columns.size() * strides[f], "pack: a factor's shape does not agree");
    }
    for (const int index : columns) {
        require(index >= 0 && index < panels * panel_columns(), "a column lies outside the matrix");
    }
    if (is_16) return pack_16(reinterpret_cast<const uint16_t*>(source.data()), columns);
    for (size_t row = 0, count; row < columns.size(); row += count) {
        char* const own = panel(columns[row] / panel_columns());
        const int column = columns[row] % panel_columns();
        count = 1;
        if (is_rotated) {
            kernels.pack_int8(reinterpret_cast<const float*>(&source[row * row_bytes]), depth, own, column);
            continue;
        }
        while (row + count < columns.size() && (column + count) % lanes &&
               columns[row + count] == columns[row] + int(count))
            count++;
        QuantizedColumns run{&source[row * row_bytes], {}, depth, column, int(count)};
        for (int f = 0; f < format.factor_count; f++) run.factors[f] = &factors[f][row * strides[f]];
        kernels.pack_quantized(format, run, own);
    }
}

void Matrix::pack_16(const uint16_t* source, std::span<const int32_t> columns) const {
    // A transpose, in blocks that stay in the first-level cache.
    constexpr int kBlockColumns = 32;
    const int count = columns.size(), stride = panel_columns();
    for (int first = 0; first < count; first += kBlockColumns) {
        for (int first_k = 0; first_k < depth; first_k += kBlockDepth) {
            const ptrdiff_t end_k = std::min(depth, first_k + kBlockDepth);
            for (int i = first; i < std::min(count, first + kBlockColumns); i++) {
                const uint16_t* from = source + size_t(i) * depth;
                uint16_t* to = column(columns[i]);
#pragma GCC unroll 8
                for (ptrdiff_t k = first_k; k < end_k; k++) to[k * stride] = from[k];
            }
        }
    }
}

}  // namespace baton
