// Compiled once for each instruction set. Nothing included here may use the standard library's functions:
// see kernels.h.
#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace baton::BATON_ISA {

extern const Kernels kKernels = {
    .name = kName,
    .lanes = kLanes,
    .pass_rows = kPassRows,
    .linear = linear,
    .attend = attend,
    .attention_scratch_floats = attention_scratch_floats,
    .store_kv = store_kv,
    .widen = widen,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .make_finite = make_finite,
    .argmax = argmax,
    .exponentiate = exponentiate,
    .truncate = truncate,
};

}  // namespace baton::BATON_ISA
