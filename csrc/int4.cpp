#include "int4.h"

#include <algorithm>
#include <bit>

#include "common.h"
#include "kernels/formats.h"

namespace baton {
namespace {

// A lane is a group, so no sum crosses lanes, and the result is the same on every machine.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = 4, kGroup = 32, kBlockGroups = kBlockDepth / kGroup;
using Groups = Lanes[kGroup];

// weight = scale * code + lowest
struct Grid {
    Lanes scale, lowest;
};

Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }
// Adding this much leaves no bits for a fraction.
Lanes nearest_up_to(Lanes x, float top) { return smaller(larger(x, Lanes{}), Lanes{} + top) + 0x1.8p23f - 0x1.8p23f; }

// Tries grids that reach past the extremes or stop short of them, and refits each to its codes by least squares.
Grid best_grid(const Groups& x, float top) {
    constexpr float kMargins[][2] = {{0, 0},       {0.3f, 0},      {0, 0.3f},     {-0.3f, 0},    {0, -0.3f},
                                     {0.3f, 0.3f}, {-0.3f, -0.3f}, {0.3f, -0.3f}, {-0.3f, 0.3f}, {0.6f, 0.6f}};
    Lanes low{}, high{}, sum{};
    for (const Lanes value : x) low = smaller(low, value), high = larger(high, value), sum += value;
    const Lanes range = larger(high - low, Lanes{} + 1e-15f), mean = sum / float(kGroup);
    Grid best{range / top, low};
    Lanes best_fit{};
    for (const auto& [below, above] : kMargins) {
        const Lanes inverse = (top + below + above) / range, shift = low * inverse + below;
        Lanes codes{}, squares{}, products{};
        for (const Lanes value : x) {
            const Lanes code = nearest_up_to(value * inverse - shift, top);
            codes += code, squares += code * code, products += code * value;
        }
        const Lanes covariance = products - codes * mean, variance = squares - codes * codes / float(kGroup);
        const Lanes scale = covariance / larger(variance, Lanes{} + 0.5f),
                    lowest = mean - scale * codes / float(kGroup);
        // The squared error is a constant less this. A zero point must lie among the codes.
        const Lanes fit = scale * covariance;
        const auto is_better = (fit > best_fit) & (lowest <= 0) & (lowest + scale * top >= 0);
        best_fit = is_better ? fit : best_fit;
        best = {is_better ? scale : best.scale, is_better ? lowest : best.lowest};
    }
    return best;
}

void round_block(const float* weights, int depth, int bits, RoundedRow row) {
    const float top = (1 << bits) - 1, zero_step = (top + 1) / 128;
    Groups x[kBlockGroups / kLanes] = {};
    for (int k = 0; k < depth; k++) x[k / kGroup / kLanes][k % kGroup][k / kGroup % kLanes] = weights[k];
    Grid grids[kBlockGroups / kLanes];
    float largest = 0;
    for (int part = 0; part < kBlockGroups / kLanes; part++) {
        grids[part] = best_grid(x[part], top);
        for (int lane = 0; lane < kLanes; lane++) largest = std::max(largest, grids[part].scale[lane]);
    }
    *row.block_scales = (std::bit_cast<uint32_t>(largest / 127) + 0xffff) >> 16;  // rounded up
    const float block_scale = std::bit_cast<float>(uint32_t(*row.block_scales) << 16);
    for (int part = 0; part < kBlockGroups / kLanes; part++) {
        const Lanes steps = larger(nearest_up_to(grids[part].scale / block_scale, 127), Lanes{} + 1);
        const Lanes inverse = 1 / (steps * block_scale);
        // The middle of the grid stays where it was, so that rounding its scale moves either end less.
        const Lanes middle = grids[part].lowest + grids[part].scale * (top / 2);
        const Lanes zeros = nearest_up_to((top / 2 - middle * inverse) / zero_step, 127);
        for (Lanes& value : x[part]) value = nearest_up_to(value * inverse + zeros * zero_step, top);
        for (int lane = 0, g = part * kLanes; lane < kLanes && g * kGroup < depth; lane++, g++) {
            row.group_scales[g] = steps[lane], row.zeros[g] = zeros[lane];
        }
    }
    for (int k = 0; k < depth; k++) row.codes[k] = x[k / kGroup / kLanes][k % kGroup][k / kGroup % kLanes];
}

}  // namespace

void round_row(const float* weights, int depth, int bits, RoundedRow row) {
    for (int first = 0; first < depth; first += kBlockDepth) {
        const int group = first / kGroup;
        round_block(
            weights + first, std::min(kBlockDepth, depth - first), bits,
            {row.codes + first, row.block_scales + first / kBlockDepth, row.group_scales + group, row.zeros + group});
    }
}

}  // namespace baton
