#include "instruction_sets.h"

#include <stdexcept>

namespace baton {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        sets.push_back(&avx512::kKernels);
    }
    // F16C is older than AVX2 and comes with it. Not every compiler can ask for it by name.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kKernels);
#endif
    sets.push_back(&portable::kKernels);
    return sets;
}

const Kernels& kernels_named(std::string_view name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this processor does not run that instruction set");
}

}  // namespace baton
