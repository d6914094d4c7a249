// How a persistent kernel's work is queued, and the memory through which its CTAs share it out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

// What a peer group takes at a time.
struct WorkUnit {
  int queue;
  int position;    // Negative if there is no more work.
  int ends_queue;  // One or zero. A bool would cost its struct a register for each byte.

  [[nodiscard]] FREENORM_HOST_DEVICE bool exists() const { return position >= 0; }
};

// The start of the scheduler's memory. That is a workspace, which may hold anything when a kernel
// starts, so the first CTA to come initializes it. These two words say how far that has got. Each
// holds WorkQueues::key during a launch, and the launch erases both.
struct alignas(32) Gate {
  std::uint64_t has_opener;
  std::uint64_t is_open;
  std::uint32_t tickets;
};

// One for each peer group follows the gate, in a sector of its own.
struct alignas(32) GroupState {
  // The length of the group's queue in the upper half, and the next position in it in the lower.
  std::uint64_t queue;
  std::uint32_t present;  // The group's CTAs that have started.
  std::uint32_t reads;    // How often the leader's peers have read `relay`.
  std::uint64_t relay;    // The leader's latest claim.
};

// Each peer group has a queue of its own, whose first unit needs no claim. The group claims the
// rest in order, and then helps with the queues of others.
struct WorkQueues {
  int groups = 0;
  int group_size = 1;  // In CTAs. A group is a whole number of clusters.
  int cluster_size = 1;
  // A group helps only those whose number is the same as its own, modulo this.
  int kinds = 1;
  // There is one queue for all, and every unit of it is claimed. So when a group gets a unit, all
  // the earlier units are with groups that are running.
  bool is_shared = false;
  bool has_claims = false;  // The queue is shared, or a queue has more than one unit.

  Gate* gate = nullptr;
  std::uint64_t key = 0;

  [[nodiscard]] FREENORM_HOST_DEVICE int ctas() const { return groups * group_size; }
  [[nodiscard]] FREENORM_HOST_DEVICE int count() const { return is_shared ? 1 : groups; }

  // The GPU starts a cluster's CTAs together. A group of several clusters is instead made up of
  // clusters that have started, in the order of their tickets.
  [[nodiscard]] FREENORM_HOST_DEVICE bool forms_groups() const { return group_size > cluster_size; }

  [[nodiscard]] FREENORM_HOST_DEVICE bool uses_memory() const {
    return has_claims || forms_groups();
  }

  [[nodiscard]] FREENORM_HOST_DEVICE GroupState& state(int group) const {
    return reinterpret_cast<GroupState*>(gate + 1)[group];
  }

  static constexpr std::size_t bytes_for(int groups) {
    return sizeof(Gate) + groups * sizeof(GroupState);
  }

  [[nodiscard]] std::size_t bytes() const {
    return groups > 0 && uses_memory() ? bytes_for(groups) : 0;
  }

  // Returns these queues with `bytes()` of memory.
  [[nodiscard]] WorkQueues in(void* memory) const;
};

}  // namespace freenorm::detail
