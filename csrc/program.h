// A model's ops, recorded once and replayed for each step away from Python.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "mask_queue.h"
#include "ops/op.h"

namespace baton {

class Program {
  public:
    Program(const Kernels& kernels, Limits limits, int threads, CoreShare share);
    ~Program() { close(); }

    OpContext& context() { return context_; }
    const Limits& limits() const { return context_.limits; }

    // All ops are appended before the first step is submitted.
    void append(OpPointer op);
    // The ops from here on are those of the draft head's steps.
    void begin_draft_head() { has_draft_head_ = true; }

    void submit(Batch batch);
    void submit_masks(MaskQueue::Masks masks) { masks_.push(std::move(masks)); }
    int fileno() const { return pool().fileno(); }
    // Throws if a step has failed.
    std::vector<Batch> collect();
    // Waits for running tiles and drops the rest. An idle program leaves its links open for its successor.
    void close();

  private:
    class Step;

    ThreadPool& pool() const;
    void close_links();

    OpContext context_;
    std::vector<OpPointer> ops_;
    std::vector<Op*> phases_[2][2];  // [is for the draft head][has adapters]
    bool has_draft_head_ = false;
    MaskQueue masks_;
    int uncollected_steps_ = 0;
    int submitted_sample_rows_ = 0;        // of the latest step; Python's side
    std::vector<int32_t> sampled_tokens_;  // by the latest step to end; the pool's side
    std::unique_ptr<ThreadPool> pool_;
};

}  // namespace baton
