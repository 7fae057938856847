// Batched LoRA. `reduce_for_adapters` is the shrink step, which multiplies rows by their `down` factors. The `linear`
// after it expands the results tile by tile, so they never need a whole output buffer.
#pragma once

#include "op.h"

namespace baton {

// Passed from the shrink op to the next `linear`. All GEMMs share it.
struct ReducedRows {
    struct Group {
        const Factors* factors;
        std::span<const int> rows;
        size_t first_float;
        int stride;
    };

    std::vector<Group> groups;  // the step's adapters that change the product
    std::vector<float> values;  // each group's rows, together

    Rows from(const Group& group, size_t index) {
        return {&values[group.first_float + index * group.stride], group.stride};
    }

    // Runs a tile of the product, whose rows and panels start as given, with each row's adapter.
    void multiply(const Kernels&, LinearTile, int first_row, int first_panel);
};

}  // namespace baton
