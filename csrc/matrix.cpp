#include "matrix.h"

#include <algorithm>

namespace baton {

uint16_t* Matrix::column(int index) const {
    const int slot = index % panel_columns();
    const int place = format == WeightFormat::bfloat16 ? slot % lanes * 2 + slot / lanes : slot;
    return reinterpret_cast<uint16_t*>(panel(index / panel_columns())) + place;
}

void Matrix::read_column(const Kernels& kernels, int index, float* output) const {
    if (format == WeightFormat::int8) {
        kernels.widen_int8(panel(index / panel_columns()), index % panel_columns(), depth, output);
    } else {
        kernels.widen(format, column(index), panel_columns(), depth, output);
    }
}

void Matrix::pack_int8(const Kernels& kernels, const float* source, std::span<const int32_t> columns) const {
    for (const int index : columns) {
        kernels.pack_int8(source, depth, panel(index / panel_columns()), index % panel_columns());
        source += depth;
    }
}

void Matrix::pack(const uint16_t* source, std::span<const int32_t> columns) const {
    // A transpose, in blocks that stay in the first-level cache.
    constexpr int kBlockColumns = 32, kBlockDepth = 256;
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
