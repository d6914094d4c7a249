// A GPU that dispatches clusters to SMs, and interleaves their warps as a seed decides.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace freenorm::detail {

struct GpuSetting {
  // By GPC, the SMs that are left by a neighbour, which holds the others until all launches end.
  std::vector<int> sms;
  int most_partly_dispatched = 4;
  // Each launch outranks the earlier ones, which get no SM while it waits for room. If not, any
  // partly dispatched launch whose cluster fits may be served.
  bool has_strict_priority = false;
};

// A CTA takes a whole SM. Each of its warps calls `run`.
struct ModelLaunch {
  int clusters;
  int cluster_size;
  int warps;
  bool has_pdl;
  std::function<void(int cta, int warp)> run;
  std::function<void()> before;  // Called once the previous launch in the stream has ended.
  std::function<void()> after;
};

struct Outcome {
  std::string fault;  // Empty if every launch has ended, and has met every requirement.
  int most_held = 0;  // The most SMs that one launch held when the GPU stopped.
};

inline constexpr const char* kDeadlock = "deadlock";

// Every warp is a fiber, and so is each stream's dispatcher. A fault abandons the fibers, so their
// stacks must own nothing.
class ModelGpu {
 public:
  ModelGpu(GpuSetting setting, unsigned seed)
      : setting_(std::move(setting)),
        random_(seed),
        starvation_(below(3) * 5),
        is_even_(below(2) == 0) {}

  void add_stream(const std::vector<ModelLaunch>& launches) {
    const Launch* previous = nullptr;
    std::vector<Launch*> stream;
    for (const ModelLaunch& each : launches) {
      Launch& launch = launches_.emplace_back(Launch{each, previous, each.clusters});
      launch.order.resize(each.clusters);
      std::iota(launch.order.begin(), launch.order.end(), 0);
      std::ranges::shuffle(launch.order, random_);
      previous = stream.emplace_back(&launch);
    }
    start(nullptr, [this, stream] {
      for (Launch* launch : stream) {
        dispatch(*launch);
      }
    });
  }

  Outcome run() {
    active_ = this;
    while (!fibers_.empty() && outcome_.fault.empty()) {
      running_ = choose();
      if (running_ == nullptr) {
        outcome_.fault = kDeadlock;
      } else {
        swapcontext(&host_, &running_->context);
        std::erase_if(fibers_, [](const auto& fiber) { return fiber->has_ended; });
      }
    }
    active_ = nullptr;
    for (const Launch& launch : launches_) {
      outcome_.most_held = std::max(outcome_.most_held, launch.held);
    }
    return outcome_;
  }

  // Fibers call the rest.
  static ModelGpu& active() { return *active_; }

  int below(int end) { return static_cast<int>(random_() % end); }

  // The running warp's thread-local pointer.
  void*& local() { return running_->local; }

  // Lets others run, and returns at a moment when the condition holds. That need not be the first
  // such moment, so a condition that does not last may be missed.
  template <class Condition>
  void wait(const Condition& condition) {
    constexpr int kMostSteps = 1'000'000;
    require(++steps_ < kMostSteps, "the launches never end");
    Fiber& self = *running_;
    self.is_ready = std::cref(condition);
    if (below(8) == 0) {
      self.weight = any_weight();
    }
    Fiber* next = choose();
    require(next != nullptr, kDeadlock);
    if (next != &self) {
      running_ = next;
      swapcontext(&self.context, &next->context);
    }
  }

  void step() {
    wait([] { return true; });
  }

  // This is cudaGridDependencySynchronize.
  void wait_for_previous_launch() {
    Launch& launch = *running_->launch;
    wait([&] { return launch.is_first_in_line(); });
    if (!std::exchange(launch.has_begun, true)) {
      launch.model.before();
    }
  }

  // Stops the GPU unless the condition holds.
  void require(bool condition, const char* fault) {
    if (!condition) {
      outcome_.fault = fault;
      setcontext(&host_);
    }
  }

 private:
  static constexpr std::size_t kStackBytes = std::size_t{64} * 1024;

  struct Launch {
    ModelLaunch model;
    const Launch* previous;
    int clusters_to_end;
    std::vector<int> order = {};
    int held = 0;
    bool has_begun = false;

    [[nodiscard]] bool is_first_in_line() const {
      return previous == nullptr || previous->clusters_to_end == 0;
    }
  };

  struct Fiber {
    std::function<bool()> is_ready = [] { return true; };
    std::uint64_t weight = 1;
    bool has_ended = false;
    Launch* launch = nullptr;
    void* local = nullptr;
    std::function<void()> body;
    ucontext_t context;
    std::byte stack[kStackBytes];
  };

  // With most seeds, a fiber is at times up to a million times less likely to run than another.
  std::uint64_t any_weight() { return std::uint64_t{1} << below(3) * starvation_; }

  // Returns one of the fibers that are ready, or null if there is none.
  Fiber* choose() {
    ready_.clear();
    std::uint64_t total = 0;
    for (const auto& fiber : fibers_) {
      if (fiber->is_ready()) {
        ready_.emplace_back(total += fiber->weight, fiber.get());
      }
    }
    if (ready_.empty()) {
      return nullptr;
    }
    return std::ranges::upper_bound(ready_, random_() % total, {}, &Share::first)->second;
  }

  void start(Launch* launch, std::function<void()> body) {
    Fiber& fiber = *fibers_.emplace_back(std::make_unique_for_overwrite<Fiber>());
    fiber.weight = any_weight();
    fiber.launch = launch;
    fiber.body = std::move(body);
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack;
    fiber.context.uc_stack.ss_size = kStackBytes;
    fiber.context.uc_link = &host_;
    makecontext(&fiber.context, run_fiber, 0);
  }

  static void run_fiber() {
    Fiber& self = *active_->running_;
    self.body();
    self.has_ended = true;
  }

  [[nodiscard]] bool may_be_served(const Launch& launch) const {
    const int room = std::ranges::max(setting_.sms);
    if (launch.model.cluster_size > room) {
      return false;
    }
    if (setting_.has_strict_priority) {
      return partly_dispatched_.back() == &launch;
    }
    return !is_even_ || std::ranges::none_of(partly_dispatched_, [&](const Launch* other) {
      return other->held < launch.held && other->model.cluster_size <= room;
    });
  }

  // Returns when all the launch's CTAs have started.
  void dispatch(Launch& launch) {
    wait([&] {
      return (launch.model.has_pdl || launch.is_first_in_line()) &&
             std::ssize(partly_dispatched_) < setting_.most_partly_dispatched;
    });
    partly_dispatched_.push_back(&launch);
    for (const int cluster : launch.order) {
      wait([&] { return may_be_served(launch); });
      int gpc = 0;
      do {
        gpc = below(static_cast<int>(setting_.sms.size()));
      } while (setting_.sms[gpc] < launch.model.cluster_size);
      start_cluster(launch, cluster, gpc);
    }
    std::erase(partly_dispatched_, &launch);
  }

  // A cluster holds its SMs until its last warp has returned.
  void start_cluster(Launch& launch, int cluster, int gpc) {
    const int size = launch.model.cluster_size;
    const int warps = launch.model.warps;
    setting_.sms[gpc] -= size;
    launch.held += size;
    const auto warps_left = std::make_shared<int>(size * warps);
    for (int index = 0; index < size * warps; ++index) {
      start(&launch, [=, this, &launch] {
        launch.model.run(cluster * size + index / warps, index % warps);
        if (--*warps_left == 0) {
          setting_.sms[gpc] += size;
          launch.held -= size;
          if (--launch.clusters_to_end == 0) {
            launch.model.after();
          }
        }
      });
    }
  }

  using Share = std::pair<std::uint64_t, Fiber*>;  // The sum of the weights up to a fiber.

  static inline ModelGpu* active_ = nullptr;

  GpuSetting setting_;  // Its `sms` are those that are free.
  std::mt19937_64 random_;
  int starvation_;
  bool is_even_;  // Whether launches grow evenly, which lets incomplete groups hold the most SMs.
  std::list<Launch> launches_;
  std::vector<const Launch*> partly_dispatched_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Share> ready_;
  Fiber* running_ = nullptr;
  ucontext_t host_{};
  int steps_ = 0;
  Outcome outcome_;
};

}  // namespace freenorm::detail
