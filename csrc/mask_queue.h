// Grammar masks on their way to a step that is already running.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "common.h"
#include "core_share.h"

namespace baton {

class MaskQueue {
  public:
    using Masks = std::vector<std::string>;  // one step's

    void push(Masks masks) {
        const std::lock_guard lock(mutex_);
        steps_.push_back(std::move(masks));
        changed_.notify_one();
    }

    // Other workers may use the cores while this waits. Throws if the queue is closed.
    Masks pop(CoreShare share) {
        std::unique_lock lock(mutex_);
        if (steps_.empty()) {
            share.set_idle();
            changed_.wait(lock, [&] { return is_closed_ || !steps_.empty(); });
            share.set_busy();
        }
        require(!steps_.empty(), "the program was closed before a step's masks came");
        Masks masks = std::move(steps_.front());
        steps_.pop_front();
        return masks;
    }

    void close() {
        const std::lock_guard lock(mutex_);
        is_closed_ = true;
        changed_.notify_one();
    }

  private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Masks> steps_;
    bool is_closed_ = false;
};

}  // namespace baton
