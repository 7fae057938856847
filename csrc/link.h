// The shared memory through which a process group runs its collectives.
//
// It works in rounds. Each rank writes its message into its own slot, and then waits at a barrier. It may read the
// other ranks' messages until the next barrier. Ranks on one host map the same memory. Across hosts each has a copy,
// and baton/backends/cpu/forwarder.py relays the other ranks' messages into it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "core_share.h"

namespace baton {

class GroupLink {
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
    GroupLink(std::span<uint8_t> memory, Shape, int member);

    const Shape& shape() const { return shape_; }
    int member() const { return member_; }

    float* outbox() const { return slot(rounds_, member_); }
    // The barrier. No rank's message is longer than `floats`. A long wait lends this worker's cores to others. Throws
    // if a rank has left.
    void barrier(size_t floats, CoreShare&);
    const float* message(int member) const { return slot(rounds_ - 1, member); }

    // Thread-safe. Unblocks this rank's waits, and those of other ranks that wait for it.
    void close();

    // For the forwarder. Waits for this rank's next message and returns its slot and length, or nothing once closed.
    std::optional<std::pair<int, size_t>> next_to_forward();
    // The other members' messages of that round are in their slots.
    void finish_forward();

  private:
    static constexpr int kMaxSlots = 8;

    // A rank's state, which the other ranks read.
    struct alignas(128) RankState {
        std::atomic<uint64_t> rounds;
        std::atomic<uint32_t> futex;  // incremented to wake sleeping ranks
        std::atomic<uint32_t> sleepers;
        std::atomic<bool> is_closed;

        void wake();
    };

    float* slot(uint64_t round, int member) const;
    bool sleep_until(RankState&, uint64_t rounds);

    const Shape shape_;
    const int member_;
    uint8_t* const memory_;
    const std::span<RankState> states_;
    uint64_t rounds_ = 0, relayed_rounds_ = 0;
    size_t message_floats_[kMaxSlots] = {};
};

}  // namespace baton
