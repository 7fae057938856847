// `--quantization int4`: rounds weights to unsigned codes, with a scale and a zero point for each 32.
#pragma once

#include <cstdint>

namespace baton {

// weight = block scale * group scale * (code - zero * 2^bits / 128), in blocks of 256 and groups of 32.
struct RoundedRow {
    uint8_t* codes;
    uint16_t* block_scales;  // bfloat16
    int8_t *group_scales, *zeros;
};

void round_row(const float* weights, int depth, int bits, RoundedRow);

}  // namespace baton
