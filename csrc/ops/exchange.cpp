// Collectives: all-reduce, all-gather, and pipeline send and receive. `post` writes a rank's message, and the next op
// waits at the group's barrier and reads the other ranks' messages.
#include "exchange.h"

#include <algorithm>
#include <numeric>

#include "ops.h"

namespace baton {
namespace {

// A barrier. Ranks synchronize even with no rows, so a step that has ended on one has stored its KV on all.
class Barrier : public Op {
  public:
    Barrier(OpContext& context, LinkPointer link, MessageFloats floats, OpPointer reading)
        : link_(*link), share_(context.share), floats_(std::move(floats)), reading_(std::move(reading)) {
        context.links.insert(std::move(link));
    }

    void prepare(const Batch& batch) override { link_.barrier(floats_(batch), share_); }
    int tile_count(const Batch& batch) const override { return reading_ ? reading_->tile_count(batch) : 0; }
    void run_tile(Batch& batch, int tile, Worker worker) override { reading_->run_tile(batch, tile, worker); }

  private:
    GroupLink& link_;
    CoreShare share_;
    const MessageFloats floats_;
    const OpPointer reading_;
};

// Each rank sends its number of tokens and of sample rows.
class CountRows : public Op {
  public:
    static constexpr size_t kFloats = 2;

    CountRows(OpContext& context, LinkPointer link) : link_(*link), share_(context.share) {
        context.links.insert(std::move(link));
    }

    void prepare(const Batch& batch) override {
        link_.outbox()[0] = batch.tokens.size();
        link_.outbox()[1] = batch.sample_rows.size();
        link_.barrier(kFloats, share_);
    }

    int tile_count(const Batch&) const override { return 1; }

    void run_tile(Batch& batch, int, Worker) override {
        for (const bool per_sample_row : {false, true}) {
            std::vector<int>& starts = batch.member_starts[per_sample_row];
            for (int member = 0; member < link_.shape().members; member++) {
                starts.push_back(starts.back() + int(link_.message(member)[per_sample_row]));
            }
        }
    }

  private:
    GroupLink& link_;
    CoreShare share_;
};

// For a group whose members all have the same rows.
OpPointer barrier_and_read(OpContext& context, LinkPointer link, Tensor rows, size_t row_floats, OpPointer reading) {
    require_room(context, *link, rows, row_floats);
    const auto floats = [=](const Batch& batch) { return rows.rows(batch) * row_floats; };
    return make_barrier(context, std::move(link), floats, std::move(reading));
}

}  // namespace

OpPointer make_barrier(OpContext& context, LinkPointer link, MessageFloats floats, OpPointer reading) {
    return std::make_unique<Barrier>(context, std::move(link), std::move(floats), std::move(reading));
}

void require_room(const OpContext& context, const GroupLink& link, const Tensor& rows, size_t row_floats) {
    require(rows.copies == 1 && row_floats * rows.members * context.limits.max_rows <= link.shape().slot_floats,
            "a message does not fit its link");
}

OpPointer make_post(OpContext& context, LinkPointer link, Tensor input, int row_floats) {
    require(input.width <= row_floats, "post: the shapes do not agree");
    require_room(context, *link, input, row_floats);
    return for_each_row(input, [=](const Batch&, size_t row) {
        std::copy_n(input.row(row), input.width, link->outbox() + row * row_floats);
    });
}

OpPointer make_all_reduce(OpContext& context, LinkPointer link, Tensor output) {
    OpPointer reading = for_each_row(output, [=](const Batch&, size_t row) {
        float* const total = output.row(row);
        std::copy_n(link->message(0) + row * output.width, output.width, total);
        for (int member = 1; member < link->shape().members; member++) {
            std::transform(total, total + output.width, link->message(member) + row * output.width, total, std::plus());
        }
    });
    return barrier_and_read(context, link, output, output.width, std::move(reading));
}

OpPointer make_gather_columns(OpContext& context, LinkPointer link, std::vector<int> widths, Tensor output) {
    require(int(widths.size()) == link->shape().members && std::ranges::min(widths) > 0 &&
                std::reduce(widths.begin(), widths.end()) == output.width,
            "gather_columns: the shapes do not agree");
    const size_t row_floats = std::ranges::max(widths);
    OpPointer reading = for_each_row(output, [=](const Batch&, int row) {
        float* next = output.row(row);
        for (size_t member = 0; member < widths.size(); member++) {
            next = std::copy_n(link->message(member) + row * row_floats, widths[member], next);
        }
    });
    return barrier_and_read(context, link, output, row_floats, std::move(reading));
}

OpPointer make_count_rows(OpContext& context, LinkPointer link) {
    require(link->shape().slot_floats >= CountRows::kFloats, "a message does not fit its link");
    return std::make_unique<CountRows>(context, std::move(link));
}

OpPointer make_gather_rows(OpContext& context, LinkPointer link, Tensor own, Tensor output) {
    require(output.members == link->shape().members && own.members == 1 && own.copies == 1 &&
                output.per_sample_row == own.per_sample_row && own.width == output.width,
            "gather_rows: the shapes do not agree");
    require_room(context, *link, own, own.width);
    const auto floats = [=](const Batch& batch) {
        const std::vector<int>& starts = batch.member_starts[own.per_sample_row];
        int most_rows = 0;
        for (size_t end = 1; end < starts.size(); end++) most_rows = std::max(most_rows, starts[end] - starts[end - 1]);
        return size_t(most_rows) * own.width;
    };
    OpPointer reading = for_each_row(output, [=](const Batch& batch, int row) {
        const std::vector<int>& starts = batch.member_starts[own.per_sample_row];
        const int member = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
        std::copy_n(link->message(member) + size_t(row - starts[member]) * own.width, own.width, output.row(row));
    });
    return make_barrier(context, link, floats, std::move(reading));
}

OpPointer make_send(OpContext& context, LinkPointer link, Tensor input) {
    require(input.per_token(), "send: the input must have a row for each token");
    context.limits.is_last_stage = false;
    return barrier_and_read(context, link, input, input.width, nullptr);
}

OpPointer make_receive(OpContext& context, LinkPointer link, Tensor output) {
    require(output.per_token(), "receive: the output must have a row for each token");
    context.limits.embedding_width = output.width;  // every stage is given the same plans
    OpPointer reading = for_each_row(output, [=](const Batch&, size_t row) {
        std::copy_n(link->message(0) + row * output.width, output.width, output.row(row));
    });
    return barrier_and_read(context, link, output, output.width, std::move(reading));
}

}  // namespace baton
