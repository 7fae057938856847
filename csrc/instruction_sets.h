#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace baton {

// The sets that this processor runs, fastest first.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(std::string_view name);

}  // namespace baton
