#include "thread_pool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cfenv>
#include <chrono>
#include <system_error>
#include <utility>

#include "common.h"
#include "kernels/kernels.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

// The spin time, about the cost of sleeping and being woken. A longer wait means that another thread was preempted, and
// spinning on would keep it from this core.
constexpr auto kSpinTime = std::chrono::microseconds(50);
// A thread yields this often, between tiles. Otherwise the OS would preempt it in the middle of a tile, and every
// thread would wait for that tile.
constexpr auto kTurnTime = std::chrono::microseconds(500);
constexpr int kPollsPerClockRead = 32;
constexpr int kLinesPerPoll = 4;

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void ThreadPool::Lane::fill(uint32_t first, uint32_t end) {
    // An empty lane is left alone: by now the phase may be over, and the lane filled for the next.
    if (first < end) range_.store(uint64_t(end) << 32 | first, std::memory_order_release);
}

int ThreadPool::Lane::claim(bool from_front) {
    uint64_t range = range_.load(std::memory_order_relaxed);
    while (true) {
        const uint32_t first = range, end = range >> 32;
        if (first >= end) return -1;
        const uint64_t rest = from_front ? range + 1 : range - (uint64_t(1) << 32);
        if (range_.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
            return from_front ? first : end - 1;
        }
    }
}

ThreadPool::ThreadPool(int threads, CoreShare share) : share_(share), lanes_(threads) {
    if (pipe(pipe_) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
    for (const int end : pipe_) {
        fcntl(end, F_SETFL, O_NONBLOCK);
        fcntl(end, F_SETFD, FD_CLOEXEC);
    }
    try {
        for (int lane = 0; lane < threads; lane++) threads_.emplace_back([=, this] { work(lane); });
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
    stopping_ = true;
    wake_all();
    for (std::thread& thread : threads_) thread.join();
    share_.set_idle();
    for (const int end : pipe_) close(end);
}

void ThreadPool::submit(std::unique_ptr<Job> job) {
    std::unique_lock lock(queue_mutex_);
    Job& queued = *queue_.emplace_back(std::move(job));
    const bool was_idle = queue_.size() == 1;
    if (was_idle) share_.set_busy();  // a running job may have lent the cores out while it waits
    lock.unlock();
    if (was_idle) start(queued);
}

std::vector<std::unique_ptr<Job>> ThreadPool::take_finished() {
    char bytes[64];
    while (read(pipe_[0], bytes, sizeof bytes) == sizeof bytes) continue;
    const std::lock_guard lock(queue_mutex_);
    return std::exchange(finished_, {});
}

void ThreadPool::work(int lane) {
    std::fesetenv(FE_DFL_ENV);  // another library may have made our parent thread flush subnormals to zero
    Clock::time_point turn_end;
    while (true) {
        const uint64_t epoch = epoch_.load();
        if (stopping_) return;
        int done = 0;
        bool owes_turn = false;
        for (int tile; !(owes_turn = Clock::now() >= turn_end) && has_core(lane) && (tile = claim(lane)) >= 0; done++) {
            if (phase_ != kNotStarted) job_->run_tile(phase_, tile, {lane, filled_lanes_});
        }
        std::span<const char> ahead;
        if (done > 0) {
            if (phase_ != kNotStarted) ahead = job_->read_after(phase_, {lane, filled_lanes_});
            if (unreported_tiles_.fetch_sub(done, std::memory_order_acq_rel) == done) {
                advance(lane);
                continue;
            }
        }
        if (owes_turn) {
            std::this_thread::yield();
            turn_end = Clock::now() + kTurnTime;
        } else {
            has_core(lane) ? wait(epoch, ahead) : park(lane);
        }
    }
}

int ThreadPool::claim(int lane) {
    for (size_t offset = 0; offset < lanes_.size(); offset++) {
        const int tile = lanes_[(lane + offset) % lanes_.size()].claim(offset == 0);
        if (tile >= 0) return tile;
    }
    return -1;
}

void ThreadPool::advance(int lane) {
    while (++phase_ < job_->phase_count()) {
        const int tiles = job_->open_phase(phase_);
        if (tiles > 1) return publish(tiles);
        if (tiles == 1) job_->run_tile(phase_, 0, {lane, filled_lanes_});
    }
    finish_job();
}

// A job begins with one empty tile, so that whichever thread is free first takes it from there.
void ThreadPool::start(Job& job) {
    job_ = &job;
    phase_ = kNotStarted;
    publish(1);
}

void ThreadPool::finish_job() {
    std::unique_lock lock(queue_mutex_);
    finished_.push_back(std::move(queue_.front()));
    queue_.pop_front();
    Job* next = queue_.empty() ? nullptr : queue_.front().get();
    if (!next) share_.set_idle();
    lock.unlock();
    // The reader that the write wakes may take this core, so the others get the next job first.
    if (next) start(*next);
    [[maybe_unused]] const auto written = write(pipe_[1], "", 1);  // a full pipe is readable already
}

void ThreadPool::publish(int tiles) {
    unreported_tiles_.store(tiles, std::memory_order_relaxed);
    const int lanes = filled_lanes_ = share_.threads(lanes_.size());
    for (int lane = 0; lane < lanes; lane++) {
        lanes_[lane].fill(part_start(tiles, lanes, lane), part_start(tiles, lanes, lane + 1));
    }
    wake_all();
}

void ThreadPool::wake_all() {
    epoch_++;
    const int parked = parked_;
    const bool unpark = parked > 0 && (stopping_ || has_core(lanes_.size() - parked));
    if (sleepers_ == 0 && !unpark) return;
    // Once the lock is free, a thread that saw the old state is inside its wait.
    sleep_mutex_.lock();
    sleep_mutex_.unlock();
    wakeup_.notify_all();
    if (unpark) core_returned_.notify_all();
}

// Lane 0 always has a core, and wakes this thread with the first phase that it opens after the core is back.
void ThreadPool::park(int lane) {
    std::unique_lock lock(sleep_mutex_);
    parked_++;
    core_returned_.wait(lock, [&] { return stopping_ || has_core(lane); });
    parked_--;
}

void ThreadPool::wait(uint64_t seen_epoch, std::span<const char> ahead) {
    const auto deadline = Clock::now() + kSpinTime;
    size_t fetched_bytes = 0;
    do {
        for (int poll = 0; poll < kPollsPerClockRead; poll++) {
            if (epoch_.load(std::memory_order_relaxed) != seen_epoch) return;
            if (fetched_bytes >= ahead.size()) relax();
            for (int line = 0; line < kLinesPerPoll && fetched_bytes < ahead.size(); line++) {
                __builtin_prefetch(ahead.data() + fetched_bytes, 0, 2);
                fetched_bytes += kCacheLineBytes;
            }
        }
    } while (Clock::now() < deadline);

    std::unique_lock lock(sleep_mutex_);
    sleepers_++;
    wakeup_.wait(lock, [&] { return epoch_ != seen_epoch; });
    sleepers_--;
}

}  // namespace baton
