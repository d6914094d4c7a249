// The scheduler of every persistent kernel. docs/architecture.md says why it cannot deadlock.
//
// One warp of each CTA calls the members, with all its lanes. `Warp` is that warp's access to
// global memory: DeviceWarp in a kernel, and a model of it in the tests. `length(queue)` gives the
// number of units in a group's queue, which is at least one, or else in the shared queue.
#pragma once

#include "scheduler/work_queues.h"

namespace freenorm::detail {

template <class Warp>
class SchedulerProtocol {
 public:
  SchedulerProtocol() = default;

  // A CTA's seat is its place in the grid or, if the queues form groups, in the order of tickets.
  FREENORM_HOST_DEVICE SchedulerProtocol(const WorkQueues& queues, int seat)
      : group_(seat / queues.group_size),
        rank_(seat % queues.group_size),
        latest_{queues.is_shared ? 0 : group_, -1, 0},
        claims_(0) {}

  // If the queues form groups, each cluster calls this once, before anything else.
  template <class Length>
  static FREENORM_HOST_DEVICE int take_ticket(const WorkQueues& queues, Length length) {
    enter(queues, length);
    return count_in(queues, queues.ctas() / queues.cluster_size);
  }

  // If the queues form groups, each CTA calls this once. It returns when the whole group has called
  // it, and what each CTA wrote before is then visible to the others.
  FREENORM_HOST_DEVICE void gather(const WorkQueues& queues) const {
    std::uint32_t& present = queues.state(group_).present;
    Warp::fence();
    Warp::add(present, 1U);
    Warp::acquire("the rest of the peer group", present,
                  static_cast<std::uint32_t>(queues.group_size));
  }

  // Returns the group's next unit. Every CTA calls this until there is none, and the CTAs of a
  // group get the same units.
  template <class Length>
  FREENORM_HOST_DEVICE WorkUnit next(const WorkQueues& queues, Length length) {
    if (!queues.is_shared && !latest_.exists()) {
      return take_own_unit(length(group_));
    }
    if (!queues.has_claims) {
      return kNone;
    }
    if (claims_ == 0 && !queues.forms_groups()) {
      enter(queues, length);
    }
    if (rank_ == 0) {
      latest_ = claim(queues);
      tell_peers(queues);
    } else {
      latest_ = hear_leader(queues);
    }
    ++claims_;
    return latest_;
  }

  // Stands for the first call of `next`, unless the queue is shared. One thread can call it.
  FREENORM_HOST_DEVICE WorkUnit take_own_unit(int length) {
    return latest_ = {group_, 0, length == 1 ? 1 : 0};
  }

  // Whether the next unit would be another group's. That is best claimed late, as its own group may
  // get to it sooner. The group's own units can be claimed well ahead.
  [[nodiscard]] FREENORM_HOST_DEVICE bool helps_next() const {
    return latest_.queue != group_ || latest_.ends_queue != 0;
  }

  // Each CTA calls this once `next` has found no unit.
  static FREENORM_HOST_DEVICE void leave(const WorkQueues& queues) {
    if (queues.has_claims && !queues.forms_groups()) {
      count_in(queues, queues.ctas());
    }
  }

 private:
  static constexpr WorkUnit kNone{0, -1, 0};

  static FREENORM_HOST_DEVICE std::uint64_t halves(std::uint32_t upper, std::uint32_t lower) {
    return std::uint64_t{upper} << 32 | lower;
  }
  static FREENORM_HOST_DEVICE int upper(std::uint64_t word) { return static_cast<int>(word >> 32); }
  static FREENORM_HOST_DEVICE int lower(std::uint64_t word) { return static_cast<int>(word); }

  // Returns once the memory has been initialized. Whoever does that is running, and waits for
  // nobody.
  template <class Length>
  static FREENORM_HOST_DEVICE void enter(const WorkQueues& queues, Length length) {
    Gate& gate = *queues.gate;
    if (Warp::exchange(gate.has_opener, queues.key) == queues.key) {
      Warp::acquire("the scheduler's gate", gate.is_open, queues.key);
      return;
    }
    Warp::store(gate.tickets, 0U);
    Warp::for_each(queues.groups, [&](int group) {
      queues.state(group) = {halves(length(group), queues.is_shared ? 0 : 1), 0, 0, 0};
    });
    Warp::fence();
    Warp::store(gate.is_open, queues.key);
  }

  // Counts the caller among all who enter, and returns how many were counted before it. Nobody
  // needs the keys after the last, which erases them for the next launch or the next replay.
  static FREENORM_HOST_DEVICE int count_in(const WorkQueues& queues, int all) {
    Gate& gate = *queues.gate;
    const auto before = static_cast<int>(Warp::add(gate.tickets, 1U));
    if (before == all - 1) {
      Warp::store(gate.has_opener, std::uint64_t{0});
      Warp::store(gate.is_open, std::uint64_t{0});
    }
    return before;
  }

  // A group stays with a queue until that is empty, since consecutive units share their operands.
  [[nodiscard]] FREENORM_HOST_DEVICE WorkUnit claim(const WorkQueues& queues) const {
    const int first = latest_.ends_queue == 0 ? latest_.queue : queue_to_help(queues);
    for (int queue = first; queue >= 0; queue = queue_to_help(queues)) {
      const std::uint64_t before = Warp::add(queues.state(queue).queue, std::uint64_t{1});
      if (lower(before) < upper(before)) {
        return {queue, lower(before), lower(before) + 1 == upper(before) ? 1 : 0};
      }
    }
    return kNone;
  }

  // Returns one of the fullest queues, or -1 if all are empty. Groups that look at the same time
  // choose differently.
  [[nodiscard]] FREENORM_HOST_DEVICE int queue_to_help(const WorkQueues& queues) const {
    if (queues.is_shared) {
      return -1;
    }
    const auto queue_at = [&](int index) { return index * queues.kinds + group_ % queues.kinds; };
    const int found =
        Warp::find_large(queues.groups / queues.kinds, group_ / queues.kinds, [&](int index) {
          const std::uint64_t queue = Warp::load(queues.state(queue_at(index)).queue);
          return upper(queue) - lower(queue);
        });
    return found < 0 ? -1 : queue_at(found);
  }

  // The relay holds all of a unit and, in its lowest bit, whether the number of claims is odd.
  FREENORM_HOST_DEVICE void tell_peers(const WorkQueues& queues) const {
    if (queues.group_size > 1) {
      GroupState& group = queues.state(group_);
      const std::uint32_t reads = claims_ * (queues.group_size - 1);
      if (claims_ > 0) {
        Warp::poll("peers to read a claim", group.reads, [&](auto seen) { return seen == reads; });
      }
      Warp::store(group.relay,
                  halves(latest_.position,
                         latest_.queue << 2 | latest_.ends_queue << 1 | (claims_ + 1) % 2));
    }
  }

  [[nodiscard]] FREENORM_HOST_DEVICE WorkUnit hear_leader(const WorkQueues& queues) const {
    GroupState& group = queues.state(group_);
    const std::uint64_t relay = Warp::poll("the leader's claim", group.relay,
                                           [&](auto seen) { return seen % 2 != claims_ % 2; });
    Warp::increment(group.reads);
    return {lower(relay) >> 2, upper(relay), lower(relay) >> 1 & 1};
  }

  int group_;
  int rank_;  // The group's first CTA is its leader, and claims for all of it.
  WorkUnit latest_;
  std::uint32_t claims_;
};

}  // namespace freenorm::detail
