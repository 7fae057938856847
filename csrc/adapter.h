// A LoRA adapter, packed by baton/backends/cpu/adapters.py.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "matrix.h"

namespace baton {

// An adapter's factors for one GEMM. `down` (lora_A) reduces a row to the ranks of each fused projection in turn.
struct Factors {
    Matrix down;
    std::vector<UpPanel> up;  // one for each panel of the product
};

struct Adapter {
    std::vector<std::optional<Factors>> by_product;
    std::shared_ptr<void> memory;  // keeps the weights alive
};

using Adapters = std::map<int, std::shared_ptr<const Adapter>>;

// The rows of a step that use one adapter, in ascending order.
struct AdapterRows {
    std::shared_ptr<const Adapter> adapter;
    std::vector<int> rows;
};

}  // namespace baton
