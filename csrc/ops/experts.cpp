// MoE as a grouped GEMM: rows are permuted so that each expert's are contiguous, multiplied, and summed back by row.
#include "experts.h"

#include <numeric>

#include "linear.h"
#include "ops.h"

namespace baton {

// A counting sort, from the back.
void ExpertGroups::sort(const Batch& batch) {
    const auto chosen_expert = [&](int choice) {
        return std::clamp(int(routes.row(choice / top_k())[choice % top_k()]), 0, expert_count - 1);
    };
    copies.resize(routes.rows(batch) * top_k());
    starts.assign(expert_count + 1, 0);
    for (size_t choice = 0; choice < copies.size(); choice++) starts[chosen_expert(choice)]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int choice = copies.size(); choice-- > 0;) copies[choice] = --starts[chosen_expert(choice)];
}

namespace {

class GroupByExpert : public Op {
  public:
    GroupByExpert(Tensor input, std::shared_ptr<ExpertGroups> groups, Tensor output)
        : input_(input), output_(output), groups_(std::move(groups)) {}

    void prepare(const Batch& batch) override { groups_->sort(batch); }
    int tile_count(const Batch& batch) const override { return input_.rows(batch); }

    void run_tile(Batch&, int row, Worker) override {
        for (const int copy : groups_->copies_of(row)) {
            if (groups_->is_own(copy)) std::copy_n(input_.row(row), input_.width, output_.row(copy));
        }
    }

  private:
    const Tensor input_, output_;
    const std::shared_ptr<ExpertGroups> groups_;
};

// An expert that no row chose has no tiles, and so is not read.
class ExpertLinear : public GroupedLinear {
  public:
    ExpertLinear(const OpContext& context, Tensor input, std::vector<Matrix> matrices, std::vector<float> biases,
                 std::optional<Activation> gate, Tensor output)
        : GroupedLinear(context.kernels, input, std::move(matrices), std::move(biases), gate, output),
          groups_(context.expert_groups) {}

    void prepare(const Batch&) override {
        blocks_.clear();
        for (int expert = groups_->first_own; expert < groups_->end_own; expert++) {
            const int first = groups_->starts[expert], rows = groups_->starts[expert + 1] - first;
            if (rows > 0) add_blocks({expert - groups_->first_own, first, rows, 0, 0});
        }
    }

  private:
    const std::shared_ptr<const ExpertGroups> groups_;
};

}  // namespace

OpPointer make_group_by_expert(OpContext& context, Tensor input, Tensor routes, int expert_count, int first_own,
                               int end_own, Tensor output) {
    const ExpertGroups groups{routes, expert_count, first_own, end_own};
    require(first_own >= 0 && first_own < end_own && end_own <= expert_count, "group_by_expert: no such experts");
    require(input.copies == 1 && same_rows(input, routes) && groups.holds_copies(output) && input.width == output.width,
            "group_by_expert: the shapes do not agree");
    context.expert_groups = std::make_shared<ExpertGroups>(groups);
    return std::make_unique<GroupByExpert>(input, context.expert_groups, output);
}

OpPointer make_expert_linear(OpContext& context, Tensor input, std::vector<Matrix> matrices, std::vector<float> biases,
                             std::optional<Activation> gate, Tensor output) {
    const auto& groups = context.expert_groups;
    require(groups && groups->holds_copies(input) && int(matrices.size()) == groups->end_own - groups->first_own,
            "expert_linear: the shapes do not agree");
    return std::make_unique<ExpertLinear>(context, input, std::move(matrices), std::move(biases), gate, output);
}

OpPointer make_combine_experts(OpContext& context, Tensor input, Tensor routes, Tensor add, Tensor output) {
    const auto groups = context.expert_groups;
    require(groups && groups->holds_copies(input) && same_shape(routes, groups->routes) && same_rows(routes, output) &&
                same_shape(add, output) && input.width == output.width,
            "combine_experts: the shapes do not agree");
    require(groups->end_own - groups->first_own == groups->expert_count, "combine_experts: other ranks have experts");
    return for_each_row(output, [=](const Batch&, int row) {
        std::copy_n(add.row(row), output.width, output.row(row));
        for (int place = 0; const int copy : groups->copies_of(row)) {
            add_weighted(input.row(copy), groups->weight(row, place++), output.width, output.row(row));
        }
    });
}

}  // namespace baton
