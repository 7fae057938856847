#include "matrix.h"

#include <algorithm>

#include "common.h"

namespace baton {

uint16_t* Matrix::column(int index) const {
    const int slot = index % panel_columns();
    const int place = format == WeightFormat::bfloat16 ? slot % lanes * 2 + slot / lanes : slot;
    return panel(index / panel_columns()) + place;
}

void Matrix::pack(const uint16_t* source, std::span<const int32_t> columns) const {
    for (const int index : columns) {
        require(index >= 0 && index < panels * panel_columns(), "a column lies outside the matrix");
    }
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
