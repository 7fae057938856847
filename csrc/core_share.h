// How many cores a worker may use right now: the host's cores, divided among its busy workers by their weights.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "common.h"

namespace baton {

class CoreShare {
  public:
    static constexpr size_t kBytes = sizeof(uint64_t) + 64;

    // `busy` is in memory that the host's workers share, and has a bit for each. A byte for each one's weight follows.
    CoreShare(void* busy, int slot, int cores)
        : busy_(static_cast<std::atomic<uint64_t>*>(busy)), bit_(uint64_t(1) << slot), cores_(cores) {}

    void set_busy() { busy_->fetch_or(bit_, std::memory_order_relaxed); }
    void set_idle() { busy_->fetch_and(~bit_, std::memory_order_relaxed); }

    // A worker that is alone runs all of its threads, even if they outnumber the cores.
    int threads(int all_threads) const {
        const uint64_t others = busy_->load(std::memory_order_relaxed) & ~bit_;
        if (others == 0) return all_threads;
        int before = 0, own = 0, total = 0;
        for (uint64_t left = others | bit_; left != 0; left &= left - 1) {
            const int slot = std::countr_zero(left);
            const int weight = std::max<int>(__atomic_load_n(weights() + slot, __ATOMIC_RELAXED), 1);
            if (uint64_t(1) << slot == bit_) before = total, own = weight;
            total += weight;
        }
        const int spare = std::max(cores_ - std::popcount(others) - 1, 0);  // once each has one
        return std::min(1 + spare * (before + own) / total - spare * before / total, all_threads);
    }

  private:
    static_assert(std::atomic<uint64_t>::is_always_lock_free);

    const uint8_t* weights() const { return reinterpret_cast<const uint8_t*>(busy_ + 1); }

    std::atomic<uint64_t>* busy_;
    uint64_t bit_;
    int cores_;
};

}  // namespace baton
