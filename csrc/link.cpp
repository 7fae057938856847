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
void sleep_on(std::atomic<uint32_t>& bell, uint32_t seen) { syscall(SYS_futex, &bell, FUTEX_WAIT, seen, nullptr); }
void wake_all_on(std::atomic<uint32_t>& bell) { syscall(SYS_futex, &bell, FUTEX_WAKE, INT_MAX); }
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

size_t Link::Shape::slot_start_bytes(int slot, int member) const {
    const size_t slot_bytes = (slot_floats * sizeof(float) / sizeof(Sign) + 1) * sizeof(Sign);
    return members * sizeof(Sign) + (size_t(slot) * members + member) * slot_bytes;
}

void Link::Sign::ring() {
    if (sleepers == 0) return;
    bell++;
    wake_all_on(bell);
}

Link::Link(std::span<uint8_t> memory, Shape shape, int member)
    : shape_(shape), member_(member), memory_(memory.data()), signs_(reinterpret_cast<Sign*>(memory_), shape.members) {
    require(member >= 0 && member < shape.members && shape.lead_rounds >= 0 && shape.slots_per_member() <= kMaxSlots,
            "a link's member or lead is out of range");
    require(memory.size() >= shape.size_bytes(), "a link's memory is too small");
}

float* Link::slot(uint64_t round, int member) const {
    return reinterpret_cast<float*>(memory_ + shape_.slot_start_bytes(round % shape_.slots_per_member(), member));
}

void Link::meet(size_t floats, CoreShare& share) {
    constexpr const char* kLost = "a rank of this worker has left its group";
    Sign& own = signs_[member_];
    if (own.is_closed) throw std::runtime_error(kLost);
    message_floats_[rounds_ % shape_.slots_per_member()] = floats;
    own.rounds = ++rounds_;
    own.ring();

    const uint64_t wanted = rounds_ - std::min<uint64_t>(rounds_, member_ == 0 ? shape_.lead_rounds : 0);
    for (Sign& sign : signs_) {
        if (poll_until(sign.rounds, wanted)) continue;
        share.set_idle();
        const bool has_come = sleep_until(sign, wanted);
        share.set_busy();
        if (!has_come) throw std::runtime_error(kLost);
    }
}

bool Link::sleep_until(Sign& sign, uint64_t rounds) {
    sign.sleepers++;
    while (true) {
        const uint32_t seen = sign.bell;
        if (sign.rounds >= rounds || sign.is_closed || signs_[member_].is_closed) break;
        sleep_on(sign.bell, seen);
    }
    sign.sleepers--;
    return sign.rounds >= rounds;
}

void Link::close() {
    signs_[member_].is_closed = true;
    for (Sign& sign : signs_) sign.ring();
}

std::optional<std::pair<int, size_t>> Link::next_to_relay() {
    if (!sleep_until(signs_[member_], relayed_rounds_ + 1)) return std::nullopt;
    const int slot = relayed_rounds_ % shape_.slots_per_member();
    return std::pair(slot, message_floats_[slot]);
}

void Link::finish_relay() {
    relayed_rounds_++;
    for (int member = 0; member < shape_.members; member++) {
        if (member == member_) continue;
        signs_[member].rounds = relayed_rounds_;
        signs_[member].ring();
    }
}

}  // namespace baton
