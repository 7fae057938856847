// MoE as a grouped GEMM: rows are permuted so that each expert's are contiguous, multiplied, and summed back by row.
#include <algorithm>
#include <numeric>

#include "linear.h"
#include "ops.h"

namespace baton {

// Where the copies of the running step lie. A choice is a row's index times `top_k`, plus a place in its route.
struct ExpertGroups {
    static constexpr int kElsewhere = -1;

    const Tensor routes;
    const int first_expert, expert_count;
    std::vector<int> starts = {};  // each expert's first copy, and then the end
    std::vector<int> copies = {};  // by choice; `kElsewhere` if this worker does not hold the expert

    int top_k() const { return routes.width / 2; }
    bool holds_copies(const Tensor& tensor) const {
        return tensor.copies == top_k() && tensor.per_sample_row == routes.per_sample_row &&
               tensor.members == routes.members;
    }

    int expert_of(int choice) const {
        const float index = routes.row(choice / top_k())[choice % top_k()] - first_expert;
        return index >= 0 && index < expert_count ? int(index) : kElsewhere;
    }

    // A counting sort, from the back.
    void sort(const Batch& batch) {
        copies.resize(routes.rows(batch) * top_k());
        starts.assign(expert_count + 1, 0);
        for (size_t choice = 0; choice < copies.size(); choice++) {
            if (const int expert = expert_of(choice); expert != kElsewhere) starts[expert]++;
        }
        std::partial_sum(starts.begin(), starts.end(), starts.begin());
        for (int choice = copies.size(); choice-- > 0;) {
            const int expert = expert_of(choice);
            copies[choice] = expert == kElsewhere ? kElsewhere : --starts[expert];
        }
    }
};

namespace {

class GroupByExpert : public Op {
  public:
    GroupByExpert(Tensor input, std::shared_ptr<ExpertGroups> groups, Tensor output)
        : input_(input), output_(output), groups_(std::move(groups)) {}

    void prepare(const Batch& batch) override { groups_->sort(batch); }
    int tile_count(const Batch& batch) const override { return input_.rows(batch); }

    void run_tile(Batch&, int row, Worker) override {
        for (const int copy : std::span(groups_->copies).subspan(row * output_.copies, output_.copies)) {
            if (copy != ExpertGroups::kElsewhere) std::copy_n(input_.row(row), input_.width, output_.row(copy));
        }
    }

  private:
    const Tensor input_, output_;
    const std::shared_ptr<ExpertGroups> groups_;
};

// An expert that no row chose has no tiles, and so is not read.
class ExpertLinear : public GroupedLinear {
  public:
    ExpertLinear(const OpContext& context, Tensor input, std::vector<Matrix> matrices, bool gated, Tensor output)
        : GroupedLinear(context.kernels, input, std::move(matrices), gated, output), groups_(context.expert_groups) {}

    void prepare(const Batch&) override {
        blocks_.clear();
        for (int expert = 0; expert < groups_->expert_count; expert++) {
            const int first = groups_->starts[expert], rows = groups_->starts[expert + 1] - first;
            if (rows > 0) add_blocks({expert, first, rows, 0, 0});
        }
    }

  private:
    const std::shared_ptr<const ExpertGroups> groups_;
};

}  // namespace

OpPointer make_group_by_expert(OpContext& context, Tensor input, Tensor routes, int first_expert, int expert_count,
                               Tensor output) {
    const ExpertGroups groups{routes, first_expert, expert_count};
    require(expert_count > 0 && input.copies == 1 && same_rows(input, routes) && groups.holds_copies(output) &&
                input.width == output.width,
            "group_by_expert: the shapes do not agree");
    context.expert_groups = std::make_shared<ExpertGroups>(groups);
    return std::make_unique<GroupByExpert>(input, context.expert_groups, output);
}

OpPointer make_expert_linear(OpContext& context, Tensor input, std::vector<Matrix> matrices, bool gated,
                             Tensor output) {
    const auto& groups = context.expert_groups;
    require(groups && groups->holds_copies(input) && int(matrices.size()) == groups->expert_count,
            "expert_linear: the shapes do not agree");
    return std::make_unique<ExpertLinear>(context, input, std::move(matrices), gated, output);
}

OpPointer make_combine_experts(OpContext& context, Tensor input, Tensor routes, std::optional<Tensor> add,
                               Tensor output) {
    const auto groups = context.expert_groups;
    require(groups && groups->holds_copies(input) && same_shape(routes, groups->routes) && same_rows(routes, output) &&
                (!add || same_shape(*add, output)) && input.width == output.width,
            "combine_experts: the shapes do not agree");
    return for_each_row(output, [=](const Batch&, int row) {
        const int top_k = input.copies;
        float* total = output.row(row);
        add ? std::copy_n(add->row(row), output.width, total) : std::fill_n(total, output.width, 0.0f);
        for (int place = 0; place < top_k; place++) {
            const int copy = groups->copies[row * top_k + place];
            if (copy == ExpertGroups::kElsewhere) continue;
            const float *values = input.row(copy), weight = routes.row(row)[top_k + place];
            for (int i = 0; i < output.width; i++) total[i] += values[i] * weight;
        }
    });
}

}  // namespace baton
