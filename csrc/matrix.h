// A weight matrix, packed for one instruction set.
//
// Output columns are grouped into panels two vectors wide, and a panel is [depth][column], so that a product
// reads it from front to back. In bfloat16 the two vectors' columns alternate: one load then gives both, by a
// shift and a mask.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace baton {

struct Matrix {
    uint16_t* data;
    WeightFormat format;
    int lanes, panels, depth;

    int panel_columns() const { return 2 * lanes; }
    size_t panel_bytes() const { return sizeof(uint16_t) * panel_columns() * depth; }
    uint16_t* panel(int index) const { return data + size_t(index) * panel_columns() * depth; }

    // A column's first weight. The others follow `panel_columns()` apart.
    uint16_t* column(int index) const;

    // Makes row i of `source`, which is [columns.size()][depth], column `columns[i]`.
    void pack(const uint16_t* source, std::span<const int32_t> columns) const;
};

}  // namespace baton
