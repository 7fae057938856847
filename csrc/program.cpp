#include "program.h"

#include <exception>

#include "common.h"

namespace baton {

// A phase for each op, and a last one, without tiles, that keeps the sampled tokens for the next step.
class Program::Step : public Job {
  public:
    using Clock = std::chrono::steady_clock;

    Step(Program& program, Batch batch)
        : batch(std::move(batch)),
          program_(program),
          ops_(program.phases_[this->batch.is_for_draft_head][!this->batch.adapter_rows[false].empty()]) {
        this->batch.is_row_finite.assign(this->batch.tokens.size(), true);
        if (this->batch.is_timed) this->batch.op_starts_ns.reserve(ops_.size() + 1);
    }

    int phase_count() const override { return ops_.size() + 1; }

    int open_phase(int phase) override {
        if (batch.is_timed) {
            const std::chrono::nanoseconds now = Clock::now().time_since_epoch();
            batch.op_starts_ns.emplace_back(phase < int(ops_.size()) ? ops_[phase]->index : -1, now.count());
        }
        if (phase == 0) batch.fill_pending_tokens(program_.sampled_tokens_);
        if (phase < int(ops_.size())) return prepare(*ops_[phase]) ? ops_[phase]->tile_count(batch) : 0;
        if (batch.segments.empty()) return 0;
        program_.sampled_tokens_.clear();
        for (const SampleRow& sample_row : batch.sample_rows) program_.sampled_tokens_.push_back(sample_row.token);
        return 0;
    }

    void run_tile(int phase, int tile, Worker worker) override { ops_[phase]->run_tile(batch, tile, worker); }

    std::span<const char> read_after(int phase, Worker worker) const override {
        const Op* next = ops_[phase]->next_to_stream;
        return next ? next->first_weights(batch, worker) : std::span<const char>();
    }

    Batch batch;
    std::exception_ptr failure;

  private:
    bool prepare(Op& op) {
        try {
            if (failure) return false;
            if (op.needs_masks() && batch.has_pending_masks())
                batch.fill_pending_masks(program_.limits(), program_.masks_.pop(program_.context_.share));
            op.prepare(batch);
        } catch (...) {
            failure = std::current_exception();
            program_.close_links();  // this rank can never resynchronize with its groups
        }
        return !failure;
    }

    Program& program_;
    const std::vector<Op*>& ops_;
};

Program::Program(const Kernels& kernels, Limits limits, int threads, CoreShare share)
    : context_{kernels, limits, threads, share} {
    require(
        threads > 0 && limits.max_rows > 0 && limits.vocab_size > 0 && limits.page_size > 0 && limits.page_count > 0,
        "threads and limits must be positive");
    pool_ = std::make_unique<ThreadPool>(threads, share);
}

ThreadPool& Program::pool() const {
    require(pool_ != nullptr, "the program is closed");
    return *pool_;
}

void Program::append(OpPointer op) {
    if (op->streams_weights()) {
        for (auto earlier = ops_.rbegin(); earlier != ops_.rend() && !(*earlier)->next_to_stream; ++earlier) {
            (*earlier)->next_to_stream = op.get();
        }
    }
    op->index = ops_.size();
    if (!op->is_for_adapters()) phases_[has_draft_head_][false].push_back(op.get());
    phases_[has_draft_head_][true].push_back(op.get());
    ops_.push_back(std::move(op));
}

void Program::submit(Batch batch) {
    require(!batch.is_for_draft_head || has_draft_head_, "the model has no draft head");
    require(!batch.is_for_draft_head || std::ranges::count(batch.positions, 0) == 0,
            "a draft head has no input at position 0");
    batch.check_tokens(limits(), submitted_sample_rows_);
    if (!batch.segments.empty()) submitted_sample_rows_ = batch.sample_rows.size();
    pool().submit(std::make_unique<Step>(*this, std::move(batch)));
    uncollected_steps_++;
}

std::vector<Batch> Program::collect() {
    std::vector<Batch> batches;
    for (const auto& job : pool().take_finished()) {
        uncollected_steps_--;
        Step& step = static_cast<Step&>(*job);
        if (step.failure) std::rethrow_exception(step.failure);
        batches.push_back(std::move(step.batch));
    }
    return batches;
}

void Program::close() {
    if (uncollected_steps_ > 0) close_links();  // one may be waiting on them
    masks_.close();
    pool_.reset();
    context_.reduced_rows.reset();
    ops_.clear();
    context_.links.clear();
}

void Program::close_links() {
    for (const LinkPointer& link : context_.links) link->close();
}

}  // namespace baton
