// How many cores a worker may use right now: the host's cores, divided among its busy workers.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "common.h"

namespace baton {

class CoreShare {
  public:
    // `busy` is in memory that the host's workers share, and has a bit for each.
    CoreShare(void* busy, int slot, int cores)
        : busy_(static_cast<std::atomic<uint64_t>*>(busy)), bit_(uint64_t(1) << slot), cores_(cores) {}

    void set_busy() { busy_->fetch_or(bit_, std::memory_order_relaxed); }
    void set_idle() { busy_->fetch_and(~bit_, std::memory_order_relaxed); }

    // A worker that is alone runs all of its threads, even if they outnumber the cores.
    int threads(int all_threads) const {
        const uint64_t others = busy_->load(std::memory_order_relaxed) & ~bit_;
        if (others == 0) return all_threads;
        const int workers = std::popcount(others) + 1, rank = std::popcount(others & (bit_ - 1));
        return std::clamp(part_start(cores_, workers, rank + 1) - part_start(cores_, workers, rank), 1, all_threads);
    }

  private:
    static_assert(std::atomic<uint64_t>::is_always_lock_free);

    std::atomic<uint64_t>* busy_;
    uint64_t bit_;
    int cores_;
};

}  // namespace baton
