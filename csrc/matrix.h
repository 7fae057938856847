// A weight matrix, packed for one instruction set.
//
// Output columns are grouped into panels two vectors wide, and a panel is [depth][column], so that a product
// reads it from front to back. In bfloat16 the two vectors' columns alternate: one load then gives both, by a
// shift and a mask. kernels/int8.h and kernels/quantized_panel.h have the blocks of the other panels.
#pragma once

#include <span>

#include "common.h"
#include "kernels/kernels.h"

namespace baton {

// Throws if no kernel takes the format.
void check_format(const WeightFormat&);
size_t column_bytes(const WeightFormat&, int depth);
InputForm input_form(const WeightFormat&);
// The floats that a row of `width` inputs takes in this form.
int input_floats(InputForm, int width);

struct Matrix {
    char* data;
    WeightFormat format;
    int lanes, panels, depth;
    size_t panel_bytes = panel_columns() * column_bytes(format, depth);

    int panel_columns() const { return 2 * lanes; }
    char* panel(int index) const { return data + index * panel_bytes; }

    // Row i of `source` becomes column `columns[i]`. It has the format's codes, or floats for `rotated_int8`, and
    // `factors` has each factor's numbers by row. The matrix must start as zeros.
    void pack(const Kernels&, std::span<const uint8_t> source, std::span<const std::span<const uint8_t>> factors,
              std::span<const int32_t> columns) const;

    void read_column(const Kernels&, int index, float* output) const;

  private:
    void pack_16(const uint16_t* source, std::span<const int32_t> columns) const;
    // At 16 bits, a column's first weight. The others follow `panel_columns()` apart.
    uint16_t* column(int index) const;
};

}  // namespace baton
