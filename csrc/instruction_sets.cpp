#include "instruction_sets.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace baton {

// clang-format off
namespace avx512_vnni { extern const Kernels kKernels[]; }
namespace avx512 { extern const Kernels kKernels[]; }
namespace avx2 { extern const Kernels kKernels[]; }
namespace neon_dotprod { extern const Kernels kKernels[]; }
namespace neon { extern const Kernels kKernels[]; }
namespace portable { extern const Kernels kKernels[]; }
// clang-format on

Tuning best_tuning() {
#if defined(__x86_64__)
    if (__builtin_cpu_is("intel")) return Tuning::intel;
#endif
    return Tuning::usual;
}

std::vector<const Kernels*> supported_kernels(Tuning tuning) {
    const int tuned = static_cast<int>(tuning);
    std::vector<const Kernels*> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&avx512_vnni::kKernels[tuned]);
        sets.push_back(&avx512::kKernels[tuned]);
    }
    // F16C is older than AVX2 and comes with it. Not every compiler can ask for it by name.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kKernels[tuned]);
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon_dotprod::kKernels[tuned]);
#elif defined(__ARM_FEATURE_DOTPROD)
    sets.push_back(&neon_dotprod::kKernels[tuned]);
#endif
    sets.push_back(&neon::kKernels[tuned]);
#endif
    sets.push_back(&portable::kKernels[tuned]);
    return sets;
}

const Kernels& kernels_named(std::string_view name, Tuning tuning) {
    for (const Kernels* kernels : supported_kernels(tuning)) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this processor does not run that instruction set");
}

}  // namespace baton
