// Compiled once for each instruction set. Nothing included here may use the standard library's functions:
// see kernels.h.
#include "attention.h"
#include "int8.h"
#include "linear.h"
#include "low_rank.h"
#include "quantized.h"
#include "recurrent.h"
#include "rowwise.h"

namespace baton::BATON_ISA {

#define BATON_QUOTE(name) #name
#define BATON_NAME(name) BATON_QUOTE(name)

template <Tuning For>
static void linear(const LinearTile& tile) {
    switch (tile.format.codes) {
        case Codes::bfloat16:
            return linear_16<For, Codes::bfloat16>(tile);
        case Codes::float16:
            return linear_16<For, Codes::float16>(tile);
        case Codes::rotated_int8:
            return linear_int8<For>(tile);
        default:
            return linear_quantized(tile);
    }
}

static void quantize(InputForm form, const float* input, int width, float* output) {
    if (form == InputForm::rotated_int8) return quantize_rotated(input, width, output);
    (form == InputForm::int8_by_16 ? quantize_groups<16> : quantize_groups<32>)(input, width, output);
}

template <Tuning For>
constexpr Kernels kTunedKernels = {
    .name = BATON_NAME(BATON_ISA),
    .lanes = kLanes,
    .pass_rows = kPassRows,
    .int8_input_block_bytes = sizeof(InputBlock),
    .panels_at_once = panels_at_once<For>,
    .linear = linear<For>,
    .expand = expand,
    .attend = attend,
    .attention_scratch_floats = attention_scratch_floats,
    .store_kv = store_kv,
    .convolve = convolve,
    .scan = scan,
    .widen = widen,
    .quantize = quantize,
    .pack_int8 = pack_int8,
    .widen_int8 = widen_int8,
    .pack_quantized = pack_quantized,
    .widen_quantized = widen_quantized,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate = rotate,
    .activate = activate_row,
    .clamped_swiglu = clamped_swiglu,
    .make_finite = make_finite,
    .argmax = argmax,
    .exponentiate = exponentiate,
    .truncate = truncate,
};

extern const Kernels kKernels[] = {kTunedKernels<Tuning::usual>, kTunedKernels<Tuning::intel>};

}  // namespace baton::BATON_ISA
