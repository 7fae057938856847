// A work-stealing thread pool. Jobs run in order. A job is a list of phases, and a phase's tiles run in any order.
//
// There is no leader. Any thread runs any tile, and the one that finishes a phase opens the next. A thread
// that waits holds nothing, so the others need not wait for it when it is asleep or has lost its core. That is
// also how cores are lent: a thread beyond the worker's share just stops claiming tiles.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "core_share.h"

namespace baton {

// The thread that runs a tile. Lane i of a phase is part i of its tiles, cut into `lanes` parts.
struct Worker {
    int lane, lanes;
};

class Job {
  public:
    virtual ~Job() = default;
    virtual int phase_count() const = 0;
    // Called once for each phase, after the one before it has ended. Returns its number of tiles.
    virtual int open_phase(int phase) = 0;
    virtual void run_tile(int phase, int tile, Worker) = 0;
    // Memory that the worker will read soon after this phase, and may fetch while it waits.
    virtual std::span<const char> read_after(int phase, Worker) const = 0;
};

class ThreadPool {
  public:
    ThreadPool(int threads, CoreShare share);
    ~ThreadPool();

    void submit(std::unique_ptr<Job> job);
    // Readable while `take_finished` has something to give.
    int fileno() const { return pipe_[0]; }
    std::vector<std::unique_ptr<Job>> take_finished();

  private:
    // The unclaimed tiles of one lane. Its owner takes them from the front and thieves from the back, so the
    // owner's reads stay consecutive.
    class alignas(128) Lane {
      public:
        void fill(uint32_t first, uint32_t end);
        int claim(bool from_front);  // -1 if none is left

      private:
        std::atomic<uint64_t> range_{0};
    };

    static constexpr int kNotStarted = -1;

    void stop();
    void work(int lane);
    bool has_core(int lane) const { return lane < share_.threads(lanes_.size()); }
    int claim(int lane);
    void advance(int lane);
    void start(Job&);
    void finish_job();
    void publish(int tiles);
    void wake_all();
    void wait(uint64_t seen_epoch, std::span<const char> ahead);
    void park(int lane);

    CoreShare share_;
    std::vector<Lane> lanes_;
    // These three change only between phases, so a thread may read them while it has unreported tiles.
    alignas(128) Job* job_ = nullptr;
    int phase_ = kNotStarted;
    int filled_lanes_ = 1;
    alignas(128) std::atomic<int> unreported_tiles_{0};
    alignas(128) std::atomic<uint64_t> epoch_{0};  // incremented when there are new tiles
    std::atomic<int> sleepers_{0};
    std::atomic<int> parked_{0};  // threads that wait for a core
    std::atomic<bool> stopping_{false};

    alignas(128) std::mutex sleep_mutex_;
    std::condition_variable wakeup_, core_returned_;

    std::mutex queue_mutex_;
    std::deque<std::unique_ptr<Job>> queue_;  // the front one is running
    std::vector<std::unique_ptr<Job>> finished_;
    int pipe_[2];
    std::vector<std::thread> threads_;
};

}  // namespace baton
