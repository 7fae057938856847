#include "link.h"

#include <chrono>
#include <climits>
#include <stdexcept>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "common.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// How long to spin. Balanced ranks usually arrive within this of each other, and sleeping would add wake-up latency.
constexpr auto kPollTime = std::chrono::microseconds(500);

// std::atomic's own wait does not reach other processes.
#ifdef __linux__
void sleep_on(std::atomic<uint32_t>& futex, uint32_t seen) { syscall(SYS_futex, &futex, FUTEX_WAIT, seen, nullptr); }
void wake_all_on(std::atomic<uint32_t>& futex) { syscall(SYS_futex, &futex, FUTEX_WAKE, INT_MAX); }
#else
void sleep_on(std::atomic<uint32_t>&, uint32_t) { std::this_thread::sleep_for(std::chrono::microseconds(100)); }
void wake_all_on(std::atomic<uint32_t>&) {}
#endif

// The spin yields, because the rank that it waits for may need this core.
bool poll_until(const std::atomic<uint64_t>& count, uint64_t wanted) {
    const auto deadline = Clock::now() + kPollTime;
    while (count < wanted) {
        if (Clock::now() >= deadline) return false;
        std::this_thread::yield();
    }
    return true;
}

}  // namespace

size_t GroupLink::Shape::slot_start_bytes(int slot, int member) const {
    const size_t slot_bytes = (slot_floats * sizeof(float) / sizeof(RankState) + 1) * sizeof(RankState);
    return members * sizeof(RankState) + (size_t(slot) * members + member) * slot_bytes;
}

void GroupLink::RankState::wake() {
    if (sleepers == 0) return;
    futex++;
    wake_all_on(futex);
}

GroupLink::GroupLink(std::span<uint8_t> memory, Shape shape, int member)
    : shape_(shape),
      member_(member),
      memory_(memory.data()),
      states_(reinterpret_cast<RankState*>(memory_), shape.members) {
    require(member >= 0 && member < shape.members && shape.lead_rounds >= 0 && shape.slots_per_member() <= kMaxSlots,
            "a link's member or lead is out of range");
    require(memory.size() >= shape.size_bytes(), "a link's memory is too small");
}

float* GroupLink::slot(uint64_t round, int member) const {
    return reinterpret_cast<float*>(memory_ + shape_.slot_start_bytes(round % shape_.slots_per_member(), member));
}

void GroupLink::barrier(size_t floats, CoreShare& share) {
    constexpr const char* kLost = "a rank of this worker has left its group";
    RankState& own = states_[member_];
    if (own.is_closed) throw std::runtime_error(kLost);
    message_floats_[rounds_ % shape_.slots_per_member()] = floats;
    own.rounds = ++rounds_;
    own.wake();

    const uint64_t wanted = rounds_ - std::min<uint64_t>(rounds_, member_ == 0 ? shape_.lead_rounds : 0);
    for (RankState& state : states_) {
        if (poll_until(state.rounds, wanted)) continue;
        share.set_idle();
        const bool has_come = sleep_until(state, wanted);
        share.set_busy();
        if (!has_come) throw std::runtime_error(kLost);
    }
}

bool GroupLink::sleep_until(RankState& state, uint64_t rounds) {
    state.sleepers++;
    while (true) {
        const uint32_t seen = state.futex;
        if (state.rounds >= rounds || state.is_closed || states_[member_].is_closed) break;
        sleep_on(state.futex, seen);
    }
    state.sleepers--;
    return state.rounds >= rounds;
}

void GroupLink::close() {
    states_[member_].is_closed = true;
    for (RankState& state : states_) state.wake();
}

std::optional<std::pair<int, size_t>> GroupLink::next_to_forward() {
    if (!sleep_until(states_[member_], relayed_rounds_ + 1)) return std::nullopt;
    const int slot = relayed_rounds_ % shape_.slots_per_member();
    return std::pair(slot, message_floats_[slot]);
}

void GroupLink::finish_forward() {
    relayed_rounds_++;
    for (int member = 0; member < shape_.members; member++) {
        if (member == member_) continue;
        states_[member].rounds = relayed_rounds_;
        states_[member].wake();
    }
}

}  // namespace baton
