// The memory through which a group of ranks exchange activations.
//
// It works in rounds. Each member writes its message into a slot of its own, and then meets the others: it counts
// itself in, and waits until they have too. It may read their messages until it next meets them. Members on one host
// map the same memory. Otherwise each has a copy, in which a relay stands in for the others.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "core_share.h"

namespace baton {

class Link {
  public:
    // The first member may be `lead_rounds` ahead of the others, if it reads nothing of theirs.
    struct Shape {
        int members, lead_rounds;
        size_t slot_floats;

        // One more for the message being read, and one for the message being written.
        int slots_per_member() const { return lead_rounds + 2; }
        size_t slot_start_bytes(int slot, int member) const;
        size_t size_bytes() const { return slot_start_bytes(slots_per_member(), 0); }
    };

    // `memory` starts as zeros.
    Link(std::span<uint8_t> memory, Shape, int member);

    const Shape& shape() const { return shape_; }
    int member() const { return member_; }

    float* outbox() const { return slot(rounds_, member_); }
    // No member's message is longer than `floats`. Lends the cores out if the wait is long, and throws if it is in
    // vain.
    void meet(size_t floats, CoreShare&);
    const float* message(int member) const { return slot(rounds_ - 1, member); }

    // From any thread. It ends this member's waits, and the others' waits for it.
    void close();

    // For a relay. Waits for this member's next message, and gives its slot and length, or nothing once closed.
    std::optional<std::pair<int, size_t>> next_to_relay();
    // The other members' messages of that round are in their slots.
    void finish_relay();

  private:
    static constexpr int kMaxSlots = 8;

    // What a member shows the others.
    struct alignas(128) Sign {
        std::atomic<uint64_t> rounds;
        std::atomic<uint32_t> bell;  // moves on to wake the sleepers
        std::atomic<uint32_t> sleepers;
        std::atomic<bool> is_closed;

        void ring();
    };

    float* slot(uint64_t round, int member) const;
    bool sleep_until(Sign&, uint64_t rounds);

    const Shape shape_;
    const int member_;
    uint8_t* const memory_;
    const std::span<Sign> signs_;
    uint64_t rounds_ = 0, relayed_rounds_ = 0;
    size_t message_floats_[kMaxSlots] = {};
};

}  // namespace baton
