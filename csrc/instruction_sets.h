#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace baton {

Tuning best_tuning();

// The sets that this processor runs, fastest first.
std::vector<const Kernels*> supported_kernels(Tuning = best_tuning());

const Kernels& kernels_named(std::string_view name, Tuning = best_tuning());

}  // namespace baton
