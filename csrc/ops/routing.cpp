// MoE top-k routing. Whatever the logits hold, even NaN, it selects distinct experts that exist.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops.h"

namespace baton {
namespace {

// The fields of `Routing` in baton/ops/protocol.py.
struct Router {
    const Kernels& kernels;
    int experts, top_k;
    bool is_softmax, normalizes;
    float scale;
    std::vector<float> bias, expert_scales;
    int groups, top_groups, scores_per_group;

    void route(const float* logits, float* output) const {
        const int padded = round_up(experts, kernels.lanes);
        float *const scores = scratch_floats(4 * padded), *const merits = scores + padded;
        score(logits, scores);
        for (int i = 0; i < experts; i++) merits[i] = bias.empty() ? scores[i] : scores[i] + bias[i];
        kernels.make_finite(merits, experts);
        if (top_groups < groups) drop_groups(merits, merits + padded, merits + 2 * padded);

        float *const chosen = output, *const weights = output + top_k;
        for (int i = 0; i < top_k; i++) chosen[i] = take_best(merits, experts);
        std::sort(chosen, chosen + top_k);
        for (int i = 0; i < top_k; i++) weights[i] = scores[int(chosen[i])];
        const float total = normalizes ? std::accumulate(weights, weights + top_k, 0.0f) + 1e-20f : 1;
        for (int i = 0; i < top_k; i++) weights[i] = weights[i] / total * scale;
        for (int i = 0; i < top_k && !expert_scales.empty(); i++) weights[i] *= expert_scales[int(chosen[i])];
    }

    void score(const float* logits, float* scores) const {
        if (!is_softmax) return kernels.activate(Activation::sigmoid, logits, experts, scores);
        const int padded = round_up(experts, kernels.lanes);
        std::copy_n(logits, experts, scores);
        kernels.make_finite(scores, experts);
        const float peak = scores[kernels.argmax(scores, padded)];
        const float total = kernels.exponentiate(scores, padded, peak, 1, -INFINITY, scores);
        for (int i = 0; i < experts; i++) scores[i] /= total;
    }

    void drop_groups(float* merits, float* group_merits, float* best) const {
        const int size = experts / groups;
        for (int group = 0; group < groups; group++) {
            const float* first = merits + group * size;
            std::partial_sort_copy(first, first + size, best, best + scores_per_group, std::greater());
            group_merits[group] = std::accumulate(best, best + scores_per_group, 0.0f);
        }
        kernels.make_finite(group_merits, groups);
        for (int i = 0; i < top_groups; i++) take_best(group_merits, groups);
        for (int group = 0; group < groups; group++) {
            if (group_merits[group] != -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
        }
    }

    // `merits` is as `make_finite` leaves it, so the one that is struck out cannot be taken again.
    int take_best(float* merits, int count) const {
        const int best = kernels.argmax(merits, round_up(count, kernels.lanes));
        merits[best] = -INFINITY;
        return best;
    }
};

}  // namespace

OpPointer make_route(OpContext& context, Tensor logits, bool is_softmax, bool normalizes, float scale,
                     std::vector<float> bias, std::vector<float> expert_scales, int groups, int top_groups,
                     int scores_per_group, Tensor output) {
    const int experts = logits.width, top_k = output.width / 2;
    require(same_rows(logits, output) && output.width == 2 * top_k && (bias.empty() || int(bias.size()) == experts) &&
                (expert_scales.empty() || int(expert_scales.size()) == experts),
            "route: the shapes do not agree");
    require(top_groups > 0 && top_groups <= groups && experts % groups == 0 && scores_per_group > 0 &&
                scores_per_group <= experts / groups && top_k <= experts / groups * top_groups,
            "route: the groups do not hold the experts to choose");
    const Router router{context.kernels, experts,    top_k,           is_softmax,
                        normalizes,      scale,      std::move(bias), std::move(expert_scales),
                        groups,          top_groups, scores_per_group};
    const int first_count = std::exchange(context.limits.routed_experts, context.limits.routed_experts + experts);
    return for_each_row(output, [=](Batch& batch, int row) {
        router.route(logits.row(row), output.row(row));
        if (batch.expert_counts.empty()) return;
        for (const float expert : std::span(output.row(row), top_k)) {
            __atomic_fetch_add(&batch.expert_counts[first_count + int(expert)], 1, __ATOMIC_RELAXED);
        }
    });
}

}  // namespace baton
