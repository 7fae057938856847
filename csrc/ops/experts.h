#pragma once

#include <algorithm>
#include <vector>

#include "op.h"

namespace baton {

// Where the copies of the running step lie. A choice is a row's index times `top_k`, plus a place in its route. Every
// rank sorts the choices of all experts, so ranks agree on the numbers of the copies. Each fills only its own experts'.
struct ExpertGroups {
    const Tensor routes;  // as the `route` op leaves them
    const int expert_count, first_own, end_own;
    std::vector<int> starts = {};  // each expert's first copy, and then the end
    std::vector<int> copies = {};  // by choice

    int top_k() const { return routes.width / 2; }
    bool holds_copies(const Tensor& tensor) const {
        return tensor.copies == top_k() && tensor.per_sample_row == routes.per_sample_row &&
               tensor.members == routes.members;
    }

    std::span<const int> copies_of(int row) const { return std::span(copies).subspan(row * top_k(), top_k()); }
    float weight(int row, int place) const { return routes.row(row)[top_k() + place]; }
    bool is_own(int copy) const { return copy >= starts[first_own] && copy < starts[end_own]; }
    int expert_of(int copy) const { return std::ranges::upper_bound(starts, copy) - starts.begin() - 1; }

    void sort(const Batch&);
};

inline void add_weighted(const float* values, float weight, int width, float* total) {
    for (int i = 0; i < width; i++) total[i] += values[i] * weight;
}

}  // namespace baton
