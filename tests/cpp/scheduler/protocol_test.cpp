// The scheduler's protocol under seeded interleavings, and the condition for its progress.
#include "scheduler/protocol.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <list>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "host/runtime/device_facts.h"
#include "model_gpu.h"
#include "model_kernel.h"

namespace freenorm::detail {
namespace {

using Launches = std::vector<KernelSetting>;

// These GPCs have room for as many clusters of each portable size as an H200 reports.
const std::vector<int> kH200Sms{18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2};
const std::vector<int> kH200SmsLess16{15, 15, 14, 14, 14, 14, 15, 7, 2, 2, 2, 2};

int total(const std::vector<int>& sms) { return std::reduce(sms.begin(), sms.end()); }

int clusters_within(const std::vector<int>& sms, int size) {
  return std::accumulate(sms.begin(), sms.end(), 0,
                         [&](int sum, int gpc) { return sum + gpc / size; });
}

// Whether a cluster of `size` is sure to fit while each launch has an incomplete group, which lacks
// at least one cluster. Either of two counts can show it. The first is of places for such a
// cluster, and is exact if all clusters have that size. The second is of the SMs that must be held
// for every GPC to have too few.
bool leaves_room(const std::vector<int>& sms, const Launches& launches, int size) {
  int places = clusters_within(sms, size);
  int spare_sms = 0;
  for (const int gpc : sms) {
    spare_sms += std::max(gpc - (size - 1), 0);
  }
  for (const KernelSetting& launch : launches) {
    const int held = launch.queues.group_size - launch.queues.cluster_size;
    places -= held / launch.queues.cluster_size * ceil_div(launch.queues.cluster_size, size);
    spare_sms -= held;
  }
  return places > 0 || spare_sms > 0;
}

// The condition for progress. Whichever launches are partly dispatched, they must leave room for
// the narrowest of their clusters or, under strict priority, for each of them.
bool must_finish(const GpuSetting& gpu, const Launches& launches) {
  for (unsigned set = 1; set < 1U << launches.size(); ++set) {
    Launches partly;
    for (unsigned index = 0; index < launches.size(); ++index) {
      if ((set >> index & 1) != 0) {
        partly.push_back(launches[index]);
      }
    }
    const auto fits = [&](const KernelSetting& launch) {
      return leaves_room(gpu.sms, partly, launch.queues.cluster_size);
    };
    if (std::ssize(partly) <= gpu.most_partly_dispatched &&
        !(gpu.has_strict_priority ? std::ranges::all_of(partly, fits)
                                  : std::ranges::any_of(partly, fits))) {
      return false;
    }
  }
  return true;
}

struct Result : Outcome {
  int late_groups;  // Of the first launch.
};

// Deals the launches out to the streams, each of which has one workspace.
Result run(const GpuSetting& setting, const Launches& launches, int streams, unsigned seed) {
  ModelGpu gpu(setting, seed);
  std::vector<Workspace> workspaces(streams);
  std::list<ModelKernel> kernels;
  for (int stream = 0; stream < streams; ++stream) {
    std::vector<ModelLaunch> in_stream;
    for (int index = stream; index < std::ssize(launches); index += streams) {
      in_stream.push_back(kernels.emplace_back(launches[index], workspaces[stream]).launch());
    }
    gpu.add_stream(in_stream);
  }
  return {gpu.run(), kernels.front().late_groups()};
}

// Gives each launch a stream, and returns the outcome of the first seed that has a fault.
Outcome first_fault(const GpuSetting& gpu, const Launches& launches, unsigned seeds) {
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Outcome outcome = run(gpu, launches, static_cast<int>(launches.size()), seed);
    if (!outcome.fault.empty()) {
      return outcome;
    }
  }
  return {};
}

KernelSetting kernel(int groups, int group_size, int cluster_size, int length) {
  return {{.groups = groups,
           .group_size = group_size,
           .cluster_size = cluster_size,
           .has_claims = length > 1},
          std::vector(groups, length)};
}

KernelSetting with_shared_queue(KernelSetting setting, int length) {
  setting.queues.is_shared = setting.queues.has_claims = true;
  setting.lengths = {length};
  return setting;
}

KernelSetting with_flaw(KernelSetting setting, Flaw flaw) {
  setting.flaw = flaw;
  return setting;
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int below(int end) { return static_cast<int>(random_() % end); }
  int up_to(int most) { return 1 + below(most); }

  KernelSetting any_kernel() {
    const int cluster_size = up_to(up_to(4));
    const int group_size = cluster_size * up_to(cluster_size > 2 ? 2 : 3);
    const bool is_shared = below(3) == 0;
    const int kinds = is_shared ? 1 : up_to(up_to(3));
    const int longest = up_to(6);
    KernelSetting setting = kernel(kinds * up_to(3), group_size, cluster_size, longest);
    setting.queues.kinds = kinds;
    std::ranges::generate(setting.lengths, [&] { return up_to(longest); });
    setting.coupling = static_cast<Coupling>(below(is_shared ? 3 : 2));
    setting.memory = static_cast<Memory>(below(3));
    setting.has_pdl = below(2) == 0;
    return is_shared ? with_shared_queue(setting, below(12)) : setting;
  }

  GpuSetting any_gpu() {
    std::vector<int> sms(up_to(3));
    std::ranges::generate(sms, [&] { return up_to(9); });
    return {sms, up_to(4), below(2) == 0};
  }

 private:
  std::mt19937 random_;
};

TEST(SchedulerProtocol, DoesEveryUnitOnceWheneverThereIsRoom) {
  for (unsigned seed = 0; seed < 5000; ++seed) {
    Dice dice(seed);
    Launches launches(dice.up_to(5));
    std::ranges::generate(launches, [&] { return dice.any_kernel(); });
    GpuSetting gpu = dice.any_gpu();
    // One SM at a time is added, so that many of these GPUs have only just enough.
    while (!must_finish(gpu, launches)) {
      ++gpu.sms[dice.below(static_cast<int>(gpu.sms.size()))];
    }
    const int streams = dice.up_to(static_cast<int>(launches.size()));
    ASSERT_EQ(run(gpu, launches, streams, seed).fault, "") << "seed " << seed;
  }
}

TEST(SchedulerProtocol, AGraphIsReplayedOnTheMemoryThatItLeft) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    Launches replays(3, Dice(seed).any_kernel());
    replays[1].memory = replays[2].memory = Memory::kAsLeft;
    ASSERT_EQ(run({{8, 6}}, replays, 1, seed).fault, "") << "seed " << seed;
  }
}

// The kernel requires that a late group gets no unit but the first of its own queue.
TEST(SchedulerProtocol, BesideANeighbourTheRunningGroupsTakeOverFromTheLateOnes) {
  const GpuSetting gpu{{5, 4}};  // The neighbour holds 7 of 16 SMs.
  for (const KernelSetting& launch : {kernel(16, 1, 1, 4), kernel(4, 4, 4, 5), kernel(4, 4, 2, 5),
                                      with_shared_queue(kernel(4, 4, 1, 1), 20)}) {
    const WorkQueues& queues = launch.queues;
    const int running =
        clusters_within(gpu.sms, queues.cluster_size) * queues.cluster_size / queues.group_size;
    for (unsigned seed = 0; seed < 100; ++seed) {
      const Result result = run(gpu, {launch}, 1, seed);
      ASSERT_EQ(result.fault, "") << "seed " << seed;
      ASSERT_GE(result.late_groups, queues.groups - running) << "seed " << seed;
    }
  }
}

TEST(SchedulerProtocol, LoneClustersWithOneUnitNeedNoMemory) {
  const Launches launches{kernel(6, 1, 1, 1), kernel(3, 4, 4, 1)};
  for (const KernelSetting& launch : launches) {
    EXPECT_EQ(launch.queues.bytes(), 0U);
  }
  EXPECT_EQ(first_fault({{4}}, launches, 50).fault, "");
}

// With K launches of groups of g CTAs in clusters of c, the condition is K (g / c - 1) < places.
TEST(SchedulerProgress, TheConditionIsExactForClustersOfOneSize) {
  for (const int size : {1, 2, 3}) {
    for (const auto& [count, clusters] : {std::pair{1, 5}, {2, 3}, {3, 3}, {4, 2}, {5, 2}}) {
      SCOPED_TRACE(testing::Message() << count << " groups of " << clusters << " x " << size);
      const Launches launches(count + 1, kernel(2, clusters * size, size, 1));
      // Both GPCs have SMs that no cluster can use.
      const int places = count * (clusters - 1);
      GpuSetting gpu{{places * size - 1, 2 * size - 1}, count};
      EXPECT_FALSE(must_finish(gpu, launches));
      const Outcome outcome = first_fault(gpu, launches, 1000);
      EXPECT_EQ(outcome.fault, kDeadlock);
      EXPECT_EQ(outcome.most_held, (clusters - 1) * size);

      ++gpu.sms[0];
      EXPECT_TRUE(must_finish(gpu, launches));
      EXPECT_EQ(first_fault(gpu, launches, 30).fault, "");
    }
  }
}

// Launches whose groups are as wide as a context of `sms` allows.
Launches widest(int count, int sms, int cluster_size) {
  const int group_size = DeviceFacts::peers_within(sms) / cluster_size * cluster_size;
  return {static_cast<std::size_t>(count), kernel(2, group_size, cluster_size, 1)};
}

// The planners form groups of single CTAs or of pairs, and GPCs are made of pairs of SMs.
TEST(SchedulerProgress, FourLaunchesOfTheWidestGroupsLeaveRoomInAnyContext) {
  for (int sms = 8; sms <= 256; sms += 2) {
    for (int pairs = 0; pairs <= 4; ++pairs) {
      Launches launches = widest(4 - pairs, sms, 1);
      std::ranges::copy(widest(pairs, sms, 2), std::back_inserter(launches));
      ASSERT_TRUE(must_finish({std::vector(sms / 2, 2)}, launches)) << sms << " SMs";
    }
  }
}

TEST(SchedulerProgress, ManyStreamsOfTheWidestGroupsFinish) {
  for (const int size : {1, 2}) {
    EXPECT_EQ(first_fault({{8, 8}}, widest(16, 16, size), 20).fault, "");
    EXPECT_EQ(first_fault({kH200Sms}, widest(5, total(kH200Sms), size), 3).fault, "");
    EXPECT_EQ(first_fault({kH200SmsLess16, 3}, widest(5, total(kH200Sms), size), 3).fault, "");
  }
}

void expect_deadlock(const GpuSetting& gpu, const Launches& launches) {
  EXPECT_FALSE(must_finish(gpu, launches));
  EXPECT_EQ(first_fault(gpu, launches, 1000).fault, kDeadlock);
}

TEST(SchedulerDeadlock, FiveLaunchesOfTheWidestGroups) {
  expect_deadlock({kH200Sms, 5}, widest(5, total(kH200Sms), 1));
}

TEST(SchedulerDeadlock, FourLaunchesOfGroupsAboveTheBound) {
  expect_deadlock({{8, 8}}, Launches(4, kernel(2, DeviceFacts::peers_within(16) + 1, 1, 1)));
}

TEST(SchedulerDeadlock, FourLaunchesOfTheWidestGroupsBesideANeighbour) {
  expect_deadlock({kH200SmsLess16}, widest(4, total(kH200Sms), 1));
}

TEST(SchedulerDeadlock, FourLaunchesOfTheWidestGroupsInClustersOfThree) {
  expect_deadlock({kH200Sms}, widest(4, total(kH200Sms), 3));
}

TEST(SchedulerDeadlock, AWideClusterWithStrictPriorityOverIncompleteGroups) {
  Launches launches = widest(1, 16, 1);
  launches.push_back(kernel(2, 8, 8, 1));
  EXPECT_EQ(first_fault({{8, 8}}, launches, 100).fault, "");
  expect_deadlock({.sms = {8, 8}, .has_strict_priority = true}, launches);
}

TEST(SchedulerDeadlock, GroupsByGridIndex) {
  const KernelSetting launch = kernel(4, 4, 1, 2);
  EXPECT_EQ(first_fault({{4, 4}}, {launch}, 100).fault, "");
  EXPECT_EQ(first_fault({{4, 4}}, {with_flaw(launch, Flaw::kSeatsByGridIndex)}, 100).fault,
            kDeadlock);
}

TEST(SchedulerDeadlock, UnitsThatWaitForEarlierOnesWithoutASharedQueue) {
  KernelSetting launch = kernel(4, 1, 1, 3);
  launch.coupling = Coupling::kPeersAndUnitBefore;
  EXPECT_EQ(first_fault({{3}}, {with_shared_queue(launch, 12)}, 100).fault, "");
  EXPECT_EQ(first_fault({{3}}, {launch}, 100).fault, kDeadlock);
}

TEST(SchedulerModel, DetectsMisusedMemory) {
  const auto fault_with = [](Flaw flaw) {
    return first_fault({{8}}, {with_flaw(kernel(2, 4, 2, 3), flaw)}, 100).fault;
  };
  EXPECT_EQ(fault_with(Flaw::kNoGather), kUnclearedMailbox);
  EXPECT_EQ(fault_with(Flaw::kKeysLeftBehind), kUninitialized);
  EXPECT_EQ(fault_with(Flaw::kTooFewBytes), kOutOfBounds);
}

}  // namespace
}  // namespace freenorm::detail
