// Collectives for experts that are divided among ranks. A rank has some columns of some experts' results. No partial
// sums are exchanged: whoever needs a result copies its columns together, so the number of ranks changes no bit.
#include "exchange.h"
#include "experts.h"
#include "ops.h"

namespace baton {
namespace {

// A rank's message is the copies of its own experts, in order.
class ExpertMessages {
  public:
    ExpertMessages(const OpContext& context, LinkPointer link, std::vector<ExpertPart> parts, int width)
        : groups(context.expert_groups), link_(std::move(link)), parts_(std::move(parts)) {
        require(groups && int(parts_.size()) == link_->shape().members, "experts: each rank must have a part");
        for (const auto& [first_expert, end_expert, first_column, columns] : parts_) {
            require(first_expert >= 0 && first_expert < end_expert && end_expert <= groups->expert_count &&
                        first_column >= 0 && columns > 0 && columns <= width - first_column,
                    "experts: a rank's part is out of range");
            row_floats_ = std::max<size_t>(row_floats_, columns);
        }
        require_room(context, *link_, groups->routes, row_floats_ * groups->top_k());
    }

    // Calls `body(values, first_column, columns)` for each rank that has some of the copy.
    template <class Body>
    void for_each_part(int copy, Body body) const {
        for (int member = 0; const auto& [first_expert, end_expert, first_column, columns] : parts_) {
            const float* message = link_->message(member++);
            if (const int first = groups->starts[first_expert]; copy >= first && copy < groups->starts[end_expert]) {
                body(message + (copy - first) * row_floats_, first_column, columns);
            }
        }
    }

    OpPointer barrier_before(OpContext& context, OpPointer reading) const {
        const auto floats = [*this](const Batch&) {
            int most_copies = 0;
            for (const auto& [first_expert, end_expert, first_column, columns] : parts_) {
                most_copies = std::max(most_copies, groups->starts[end_expert] - groups->starts[first_expert]);
            }
            return most_copies * row_floats_;
        };
        return make_barrier(context, link_, floats, std::move(reading));
    }

    const std::shared_ptr<const ExpertGroups> groups;

  private:
    const LinkPointer link_;
    const std::vector<ExpertPart> parts_;
    size_t row_floats_ = 0;
};

}  // namespace

OpPointer make_post_copies(OpContext& context, LinkPointer link, Tensor input, int row_floats) {
    const auto groups = context.expert_groups;
    require(groups && groups->holds_copies(input) && input.width <= row_floats, "post_copies: the shapes do not agree");
    require_room(context, *link, groups->routes, size_t(row_floats) * input.copies);
    return for_each_row(input, [=](const Batch&, int copy) {
        if (!groups->is_own(copy)) return;
        const size_t index = copy - groups->starts[groups->first_own];
        std::copy_n(input.row(copy), input.width, link->outbox() + index * row_floats);
    });
}

OpPointer make_gather_copies(OpContext& context, LinkPointer link, std::vector<ExpertPart> parts, Tensor output) {
    const ExpertMessages messages(context, std::move(link), std::move(parts), output.width);
    require(messages.groups->holds_copies(output), "gather_copies: the shapes do not agree");
    OpPointer reading = for_each_row(output, [=](const Batch&, int copy) {
        if (!messages.groups->is_own(copy)) return;
        messages.for_each_part(copy, [&](const float* values, int first_column, int columns) {
            std::copy_n(values, columns, output.row(copy) + first_column);
        });
    });
    return messages.barrier_before(context, std::move(reading));
}

OpPointer make_combine_copies(OpContext& context, LinkPointer link, std::vector<ExpertPart> parts, Tensor routes,
                              int replica, Tensor add, Tensor output) {
    const ExpertMessages messages(context, std::move(link), std::move(parts), output.width);
    require(same_shape(routes, messages.groups->routes) && same_shape(add, output) && output.copies == 1 &&
                output.members == 1 && output.per_sample_row == routes.per_sample_row && replica >= 0 &&
                replica < routes.members,
            "combine_copies: the shapes do not agree");
    OpPointer reading = for_each_row(output, [=](const Batch& batch, int own_row) {
        const int row = own_row + (routes.members > 1 ? batch.member_starts[output.per_sample_row][replica] : 0);
        std::copy_n(add.row(own_row), output.width, output.row(own_row));
        for (int place = 0; const int copy : messages.groups->copies_of(row)) {
            const float weight = messages.groups->weight(row, place++);
            messages.for_each_part(copy, [&](const float* values, int first_column, int columns) {
                add_weighted(values, weight, columns, output.row(own_row) + first_column);
            });
        }
    });
    return messages.barrier_before(context, std::move(reading));
}

}  // namespace baton
