// A persistent kernel for the ModelGpu. It runs the real protocol, and checks all that it does.
#pragma once

#include <array>
#include <bitset>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "model_gpu.h"
#include "scheduler/protocol.h"

namespace freenorm::detail {

// Whom a CTA waits for in a unit.
enum class Coupling { kPeers, kPeersInSomeUnits, kPeersAndUnitBefore };

// What the workspace holds when a launch begins.
enum class Memory { kRandom, kZeros, kAsLeft };

// A mistake that the kernel makes on purpose.
enum class Flaw { kNone, kSeatsByGridIndex, kNoGather, kKeysLeftBehind, kTooFewBytes };

struct KernelSetting {
  WorkQueues queues;
  std::vector<int> lengths;  // One for each queue.
  Coupling coupling = Coupling::kPeers;
  Memory memory = Memory::kRandom;
  bool has_pdl = false;
  Flaw flaw = Flaw::kNone;
};

inline constexpr int kMostCtas = 132;
using Workspace = std::array<Gate, kMostCtas + 2>;

inline constexpr const char* kUnclearedMailbox = "a mailbox is read before it is visibly cleared";
inline constexpr const char* kUninitialized = "the memory is read before it is visibly initialized";
inline constexpr const char* kOutOfBounds = "memory is accessed outside bytes()";

// One launch. As in the real kernels, one warp of a CTA claims units while another works on them.
class ModelKernel {
 public:
  ModelKernel(const KernelSetting& setting, Workspace& workspace)
      : setting_(setting),
        bytes_(setting.queues.bytes() - (setting.flaw == Flaw::kTooFewBytes ? sizeof(Gate) : 0)),
        queues_(setting.queues.in(bytes_ > 0 ? workspace.data() : nullptr)),
        memory_(std::as_writable_bytes(std::span(workspace))),
        ctas_(queues_.ctas(), Cta{this}),
        clusters_(queues_.ctas() / queues_.cluster_size),
        series_(queues_.groups),
        is_drained_(queues_.kinds) {
    for (const int length : setting.lengths) {
      units_.emplace_back(length);
    }
  }

  ModelLaunch launch() {
    return {static_cast<int>(clusters_.size()),
            queues_.cluster_size,
            2,
            setting_.has_pdl,
            [this](int cta, int warp) { warp == 0 ? schedule(cta) : work(ctas_[cta]); },
            [this] { fill_memory(); },
            [this] { check_the_end(); }};
  }

  // The groups that came to work after another of their kind had run out of it.
  [[nodiscard]] int late_groups() const { return late_groups_; }

 private:
  // Plain writes are visible only to those who have synchronized with the writer. There is a bit
  // for clearing each seat's mailbox, and one for initializing the scheduler's memory.
  using Writes = std::bitset<kMostCtas + 1>;
  static constexpr int kInitialization = kMostCtas;

  struct Cta {
    ModelKernel* kernel;
    int seat = -1;
    int claimed = 0;  // The answers that it has had from `next`.
    int started = 0;
    Writes visible = {};
    Writes fenced = {};
  };

  struct Cluster {
    int ticket = -1;
    int arrivals = 0;
    Writes visible;
  };

  struct Unit {
    int group = -1;
    int reached = 0;  // In CTAs, as is `done`.
    int done = 0;
  };

  static ModelGpu& gpu() { return ModelGpu::active(); }
  static void require(bool condition, const char* fault) { gpu().require(condition, fault); }

  // The model of DeviceWarp. Others may run before each access.
  class Warp {
   public:
    template <class Word>
    static Word load(Word& word) {
      return poll("", word, [](Word) { return true; });
    }

    template <class Word>
    static void store(Word& word, Word value) {
      offset_of(word);
      gpu().step();
      word = value;
      released(word) = cta().fenced;
    }

    template <class Word>
    static Word exchange(Word& word, Word value) {
      const Word old = load(word);
      word = value;
      released(word) |= cta().fenced;
      return old;
    }

    template <class Word>
    static Word add(Word& word, Word value) {
      const Word old = exchange(word, Word{});
      word = old + value;
      return old;
    }

    static void increment(std::uint32_t& word) { add(word, 1U); }

    static void fence() { cta().fenced = cta().visible; }

    template <class Word, class Wanted>
    static Word poll(const char* /*name*/, Word& word, Wanted wanted) {
      const bool is_key = offset_of(word) < offsetof(Gate, tickets);
      require(is_key || cta().visible[kInitialization], kUninitialized);
      gpu().wait([&] { return wanted(word); });
      return word;
    }

    template <class Word>
    static void acquire(const char* name, Word& word, Word wanted) {
      poll(name, word, [&](Word seen) { return seen == wanted; });
      cta().visible |= released(word);
    }

    // The protocol uses this only to initialize the memory, with plain writes.
    template <class Function>
    static void for_each(int count, Function function) {
      require(!std::exchange(cta().kernel->is_opened_, true), "the memory is initialized twice");
      for (int index = 0; index < count; ++index) {
        gpu().step();
        function(index);
      }
      cta().visible.set(kInitialization);
    }

    // This makes any choice that DeviceWarp's contract allows.
    template <class ValueAt>
    static int find_large(int count, int /*turn*/, ValueAt value_at) {
      std::array<int, kMostCtas> values{};
      for (int index = 0; index < count; ++index) {
        values.at(index) = value_at(index);
      }
      const int largest = std::ranges::max(values);
      while (largest > 0) {
        if (const int index = gpu().below(count); values[index] > largest / 2) {
          return index;
        }
      }
      return -1;
    }

   private:
    static Cta& cta() { return *static_cast<Cta*>(gpu().local()); }

    template <class Word>
    static std::size_t offset_of(const Word& word) {
      const ModelKernel& kernel = *cta().kernel;
      const std::size_t offset = reinterpret_cast<std::uintptr_t>(&word) -
                                 reinterpret_cast<std::uintptr_t>(kernel.memory_.data());
      require(offset < kernel.bytes_, kOutOfBounds);
      return offset;
    }

    // What becomes visible to a CTA that acquires the word.
    template <class Word>
    static Writes& released(const Word& word) {
      return cta().kernel->released_[offset_of(word)];
    }
  };

  using Scheduler = SchedulerProtocol<Warp>;

  [[nodiscard]] auto length() const {
    return [this](int queue) { return setting_.lengths.at(queues_.is_shared ? 0 : queue); };
  }

  void sync_cluster(Cluster& cluster, Cta& cta) const {
    const int all = round_up(++cluster.arrivals, queues_.cluster_size);
    cluster.visible |= cta.visible;
    gpu().wait([&] { return cluster.arrivals >= all; });
    cta.visible |= cluster.visible;
  }

  // This follows take_seat and sync_seated_peers.
  void join(int index) {
    Cta& cta = ctas_[index];
    Cluster& cluster = clusters_[index / queues_.cluster_size];
    const int rank = index % queues_.cluster_size;
    gpu().wait_for_previous_launch();
    cta.seat = index;
    if (queues_.forms_groups()) {
      if (rank == 0) {
        cluster.ticket = Scheduler::take_ticket(queues_, length());
      }
      sync_cluster(cluster, cta);
      if (setting_.flaw != Flaw::kSeatsByGridIndex) {
        cta.seat = cluster.ticket * queues_.cluster_size + rank;
      }
    }
    require(is_below(cta.seat, queues_.ctas()) && !cleared_[cta.seat], "a seat is not vacant");
    cleared_.set(cta.seat);
    cta.visible.set(cta.seat);
    if (!queues_.forms_groups()) {
      sync_cluster(cluster, cta);
    } else if (setting_.flaw != Flaw::kNoGather) {
      Scheduler(queues_, cta.seat).gather(queues_);
    }
  }

  // A CTA claims its next unit with up to two that it has not started. A claim from the shared
  // queue must get a later unit than all that were answered before it began.
  void schedule(int index) {
    Cta& cta = ctas_[index];
    gpu().local() = &cta;
    join(index);
    const int group = cta.seat / queues_.group_size;
    const bool leads = cta.seat % queues_.group_size == 0;
    const bool is_late = leads && is_drained_[group % queues_.kinds];
    late_groups_ += is_late ? 1 : 0;
    Scheduler scheduler(queues_, cta.seat);
    for (;;) {
      const int latest = latest_position_;
      const WorkUnit unit = scheduler.next(queues_, length());
      record(group, cta.claimed++, unit);
      if (!unit.exists()) {
        is_drained_[group % queues_.kinds] = true;
        Scheduler::leave(queues_);
        return;
      }
      require(!is_late || (!queues_.is_shared && unit.position == 0),
              "a group gave up while there was work to claim");
      const bool is_last = unit.position + 1 == setting_.lengths[unit.queue];
      require(queues_.is_shared || scheduler.helps_next() == (is_last || unit.queue != group),
              "a CTA is wrong about whose unit comes next");
      if (queues_.is_shared && leads) {
        require(unit.position > latest, "the shared queue's units are out of order");
        latest_position_ = std::max(latest_position_, unit.position);
      }
      const int ahead = gpu().below(3);
      gpu().wait([&] { return cta.started + ahead >= cta.claimed; });
    }
  }

  // Checks a CTA's answer from `next`, after it has had `count` others.
  void record(int group, int count, WorkUnit unit) {
    std::vector<WorkUnit>& series = series_[group];
    if (count < std::ssize(series)) {
      require(series[count].queue == unit.queue && series[count].position == unit.position,
              "peers get different units");
      return;
    }
    series.push_back(unit);
    if (unit.exists()) {
      require(is_below(unit.queue, queues_.count()) && unit.position < setting_.lengths[unit.queue],
              "a unit is in no queue");
      require(std::exchange(at(unit).group, group) < 0, "a unit is handed out twice");
      if (!queues_.is_shared) {
        require(unit.position > 0 || unit.queue == group, "a first unit goes to another group");
        require(unit.queue % queues_.kinds == group % queues_.kinds, "a group helps another kind");
      }
    }
  }

  void work(Cta& cta) {
    for (;;) {
      gpu().wait([&] { return cta.claimed > cta.started; });
      const WorkUnit unit = series_[cta.seat / queues_.group_size][cta.started++];
      if (!unit.exists()) {
        return;
      }
      // The GEMM and the row loops need the next unit before they can finish this one.
      if (gpu().below(2) == 0) {
        gpu().wait([&] { return cta.claimed > cta.started; });
      }
      if (setting_.coupling != Coupling::kPeersInSomeUnits ||
          (unit.queue + unit.position) % 4 == 3) {
        exchange(cta, at(unit));
      }
      if (setting_.coupling == Coupling::kPeersAndUnitBefore) {
        wait_for_unit_before(unit);
      }
      gpu().step();
      ++at(unit).done;
    }
  }

  void exchange(const Cta& cta, Unit& unit) const {
    const int leader = cta.seat - cta.seat % queues_.group_size;
    for (int rank = 0; rank < queues_.group_size; ++rank) {
      require(cta.visible[leader + rank], kUnclearedMailbox);
    }
    ++unit.reached;
    gpu().wait([&] { return unit.reached == queues_.group_size; });
  }

  // If there are several queues, they are equally long, and take the units in turn.
  void wait_for_unit_before(WorkUnit unit) {
    if (const int index = unit.position * queues_.count() + unit.queue - 1; index >= 0) {
      const Unit& before = at({index % queues_.count(), index / queues_.count(), 0});
      gpu().wait([&] { return before.done == queues_.group_size; });
    }
  }

  Unit& at(WorkUnit unit) { return units_[unit.queue][unit.position]; }

  void fill_memory() {
    if (setting_.memory != Memory::kAsLeft) {
      const int values = setting_.memory == Memory::kZeros ? 1 : 256;
      std::ranges::generate(memory_, [&] { return static_cast<std::byte>(gpu().below(values)); });
    }
    if (setting_.flaw == Flaw::kKeysLeftBehind) {
      queues_.gate->has_opener = queues_.gate->is_open = queues_.key;
    }
    beyond_.assign(memory_.subspan(bytes_).begin(), memory_.subspan(bytes_).end());
  }

  void check_the_end() const {
    for (const std::vector<Unit>& queue : units_) {
      for (const Unit& unit : queue) {
        require(unit.done == queues_.group_size, "a unit is not done by a whole group");
      }
    }
    require(std::ranges::equal(memory_.subspan(bytes_), beyond_), kOutOfBounds);
    require(bytes_ == 0 || (queues_.gate->has_opener == 0 && queues_.gate->is_open == 0),
            "a key is not erased");
  }

  KernelSetting setting_;
  std::size_t bytes_;
  WorkQueues queues_;
  std::span<std::byte> memory_;
  std::vector<std::byte> beyond_;           // What the workspace held after its first bytes_.
  std::map<std::size_t, Writes> released_;  // By a word's offset.
  std::vector<Cta> ctas_;
  std::vector<Cluster> clusters_;
  std::vector<std::vector<Unit>> units_;       // By queue and position.
  std::vector<std::vector<WorkUnit>> series_;  // By group, its answers from `next`.
  std::vector<bool> is_drained_;               // By kind, whether a group has found no more work.
  Writes cleared_;
  bool is_opened_ = false;
  int latest_position_ = -1;
  int late_groups_ = 0;
};

}  // namespace freenorm::detail
