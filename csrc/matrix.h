// A weight matrix, packed for one instruction set.
//
// Output columns are grouped into panels two vectors wide, and a panel is [depth][column], so that a product
// reads it from front to back. In bfloat16 the two vectors' columns alternate: one load then gives both, by a
// shift and a mask. kernels/int8.h has the blocks of an int8 panel.
#pragma once

#include <span>

#include "common.h"
#include "kernels/kernels.h"

namespace baton {

struct Matrix {
    char* data;
    WeightFormat format;
    int lanes, panels, depth;

    int panel_columns() const { return 2 * lanes; }
    size_t panel_bytes() const {
        const bool is_int8 = format == WeightFormat::int8;
        return panel_columns() * (is_int8 ? divide_up(depth, kInt8Block) * kInt8WeightBlockBytes : depth * size_t(2));
    }
    char* panel(int index) const { return data + index * panel_bytes(); }

    // Make row i of `source`, which is [columns.size()][depth], column `columns[i]`.
    void pack(const uint16_t* source, std::span<const int32_t> columns) const;
    void pack_int8(const Kernels&, const float* source, std::span<const int32_t> columns) const;

    void read_column(const Kernels&, int index, float* output) const;

  private:
    // At 16 bits, a column's first weight. The others follow `panel_columns()` apart.
    uint16_t* column(int index) const;
};

}  // namespace baton
