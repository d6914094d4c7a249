// In every plan, the queues match the grid, the peer groups are small, and the workspace has room.
#include "scheduler/work_queues.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <initializer_list>
#include <random>

#include "../attention/short_keys/long_queues.h"
#include "../support/log_uniform.h"
#include "attention_arguments.h"
#include "attention_verdicts.h"
#include "backward_arguments.h"
#include "host/activation_backward/planner.h"
#include "host/attention/planning/planner.h"
#include "host/linear_norm/planner.h"
#include "host/norm_linear/planner.h"
#include "host/normalize/planner.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

// A layout only counts from this address, and reads nothing.
constexpr std::uintptr_t kStart = std::uintptr_t{1} << 56;
void* const kWorkspace = reinterpret_cast<void*>(kStart);  // NOLINT(performance-no-int-to-ptr)

class PlannedQueues : public testing::Test {
 protected:
  // Calls `check(device, round)`.
  template <class Check>
  void on_each_hopper(int rounds, Check check) {
    for (const DeviceFacts& device : kHoppers) {
      for (int round = 0; round < rounds; ++round) {
        SCOPED_TRACE(testing::Message() << device.sm_count << " SMs, round " << round);
        check(device, round);
        ASSERT_FALSE(HasFailure());
      }
    }
    EXPECT_GT(with_memory_, rounds);
  }

  static void expect_sound(const WorkQueues& queues, int ctas, const DeviceFacts& device) {
    EXPECT_EQ(queues.ctas(), ctas);
    EXPECT_EQ(queues.group_size % queues.cluster_size, 0);
    EXPECT_EQ(queues.groups % queues.kinds, 0);
    EXPECT_TRUE(!queues.forms_groups() || queues.group_size <= device.most_peers)
        << queues.group_size;
    EXPECT_TRUE(queues.has_claims || !queues.is_shared);
  }

  // The queues lie at `place`, in a workspace of `bytes`, and none of the `others` starts in them.
  // Those that start before them come earlier in the layout, and so end before them.
  void expect_room(const WorkQueues& queues, const void* place, std::size_t bytes,
                   std::initializer_list<const void*> others) {
    if (!queues.has_claims && !queues.forms_groups()) {
      EXPECT_EQ(queues.bytes(), 0);
      return;
    }
    ++with_memory_;
    const auto offset = [](const void* data) {
      return reinterpret_cast<std::uintptr_t>(data) - kStart;
    };
    const std::size_t begin = offset(place);
    const std::size_t end = begin + sizeof(Gate) + queues.groups * sizeof(GroupState);
    EXPECT_EQ(begin % alignof(Gate), 0);
    EXPECT_LE(end, bytes);
    for (const void* other : others) {
      EXPECT_TRUE(other == nullptr || offset(other) < begin || offset(other) >= end);
    }
  }

  std::int64_t rows() { return log_uniform(22, random_); }
  std::int64_t width() { return 8 * log_uniform(11, random_); }

  AttentionExtents attention_extents(int round) {
    return {.sequences = log_uniform(10, random_),
            .tokens = log_uniform(14, random_),
            .heads = log_uniform(round % 2 == 0 ? 4.1 : 6, random_),
            .keys = log_uniform(8, random_),
            .is_varlen = round % 3 == 0};
  }

  std::mt19937 random_{0};
  int with_memory_ = 0;  // So that no test passes for want of a queue that needs any.
};

TEST(WorkQueues, NeedMemoryOnlyToClaimOrToFormGroups) {
  EXPECT_EQ((WorkQueues{.groups = 5, .group_size = 4, .cluster_size = 4}).bytes(), 0);
  EXPECT_EQ((WorkQueues{.groups = 0, .group_size = 4, .has_claims = true}).bytes(), 0);
  EXPECT_EQ((WorkQueues{.groups = 5, .has_claims = true}).bytes(), 6 * 32);
  EXPECT_EQ((WorkQueues{.groups = 5, .group_size = 4, .cluster_size = 2}).bytes(), 6 * 32);
}

TEST_F(PlannedQueues, OfLinearNorm) {
  on_each_hopper(300, [&](const DeviceFacts& device, int round) {
    const LinearNormProblem problem{
        .m = rows(), .k = width(), .n = width(), .is_backward = round % 2 == 0};
    for (const LinearNormFusedConfig& config : fused_candidates(problem, device)) {
      const WorkQueues queues = config.schedule.queues();
      const LinearNormFusedWorkspace parts = lay_out(problem, config, kWorkspace);
      expect_sound(queues, config.schedule.ctas(), device);
      EXPECT_EQ(queues.forms_groups(), config.transport == Transport::kGlobal);
      EXPECT_EQ(queues.group_size, config.schedule.column_tiles * config.schedule.stack_height());
      expect_room(queues, parts.queues, parts.bytes, {parts.mailboxes});
    }
  });
}

// The launch chooses the grid, from the alignment of each row batch.
TEST_F(PlannedQueues, OfLinearNormsUnfusedBackwardPass) {
  on_each_hopper(100, [&](const DeviceFacts& device, int round) {
    const LinearNormProblem problem{
        .m = rows(), .k = width(), .n = 4 * width(), .is_backward = true};
    const LinearNormUnfusedConfig config = unfused_config(problem);
    const LinearNormUnfusedWorkspace parts = lay_out(config, kWorkspace);
    for (const int sm_count : {device.sm_count, kMostSms}) {
      const StreamingGrid grid = StreamingGrid::of(
          config.row_batch_size, problem.n, round % 2 == 0 ? Access::kChunks : Access::kElements,
          sm_count, device.resident_clusters);
      expect_room(grid.queues(), parts.queues, parts.bytes, {parts.product, parts.scratch.data});
    }
  });
}

TEST_F(PlannedQueues, OfTheGemmsOfAnMlp) {
  on_each_hopper(100, [&](const DeviceFacts& device, int round) {
    NormLinearProblem problem{
        .m = rows(), .k = width(), .widths = {width()}, .needs_fold = round % 2 == 0};
    for (const GemmConfig& config : lazy_candidates(problem.m, problem, device)) {
      const LazyWorkspace parts = lay_out(problem, config, kWorkspace);
      expect_sound(config.schedule.queues(), config.schedule.ctas(), device);
      EXPECT_FALSE(config.schedule.queues().forms_groups());
      expect_room(config.schedule.queues(), parts.queues, parts.bytes,
                  {parts.weights[0], parts.terms[0]});
    }

    const NormLinearChoice plain = choose(problem, device, {Path::kUnfused, 128});
    const auto& config = std::get<NormThenGemmConfig>(plain.config);
    const NormThenGemmWorkspace parts = lay_out(config, kWorkspace);
    expect_room(config.gemm.value_or(GemmConfig{}).schedule.queues(), parts.queues,
                plain.plan.workspace_bytes, {parts.normalized, parts.product});

    problem.skips_norm = true;
    problem.needs_fold = false;
    const ActivationBackwardProblem backward{problem, round % 3};
    const ActivationBackwardChoice choice = choose(backward, device, {Path::kFused});
    const ActivationBackwardWorkspace sums = lay_out(backward, choice, kWorkspace);
    expect_room(choice.fused.value_or(GemmConfig{}).schedule.queues(), sums.queues,
                choice.plan.workspace_bytes, {sums.bias_parts[0], sums.bias_parts[1]});
  });
}

TEST_F(PlannedQueues, OfTheStreamingBackwardPasses) {
  on_each_hopper(300, [&](const DeviceFacts& device, int) {
    const auto check = [&](const auto& arguments) {
      const StreamingConfig config = streaming_config(arguments, device);
      const StreamingWorkspace parts = lay_out(arguments, config, kWorkspace);
      expect_sound(config.shape.queues(), config.shape.segments * config.shape.ctas_down, device);
      expect_room(config.shape.queues(), parts.queues, config.plan.workspace_bytes,
                  {parts.segment_sums, parts.grad_norm_weight, parts.grad_norm_bias});
    };
    const std::int64_t m = rows();
    const std::int64_t n = log_uniform(16, random_);
    check(normalize_backward_arguments(m, round_up<std::int64_t>(n, 8)));
    check(fold_backward_arguments(m, n));
  });
}

TEST_F(PlannedQueues, OfAttention) {
  on_each_hopper(400, [&](const DeviceFacts& device, int round) {
    const AttentionExtents extents = attention_extents(round);
    const auto check = [&](const AttentionConfig& config) {
      const AttentionWorkspace parts = lay_out(config, kWorkspace);
      expect_sound(config.queues, config.plan.ctas, device);
      EXPECT_EQ(config.queues.forms_groups(), config.transport == Transport::kGlobal);
      EXPECT_EQ(config.queues.cluster_size, config.plan.cluster_size);
      EXPECT_LE(config.plan.cluster_size, kPortableClusterSize);
      EXPECT_LE(parts.bytes, config.plan.workspace_bytes);
      expect_room(config.queues, parts.queues, parts.bytes,
                  {config.mailbox_bytes > 0 ? parts.mailboxes : nullptr, parts.rest});
      // Without claims, a peer group does one unit.
      if (config.plan.has_long_keys) {
        EXPECT_TRUE(config.queues.is_shared ||
                    config.work_tiles.capacity() <= config.queues.groups);
      } else {
        EXPECT_EQ(config.queues.has_claims, config.schedule.units() > 1);
        EXPECT_EQ(config.queues.groups / config.queues.kinds, config.schedule.peer_groups);
      }
    };
    check(attention_config(attention_arguments(extents), device));
    FlashNormAttentionBackwardArguments backward = attention_backward_arguments(extents);
    backward.deterministic = round % 5 < 2;
    const AttentionConfig config = attention_config(backward, device);
    check(config);
    // A work tile that waits for the one before it needs that to be with a CTA that runs.
    EXPECT_TRUE(config.queues.is_shared || !(config.plan.has_long_keys && backward.deterministic));
  });
}

// The tests on a GPU count on this, and cannot see it.
TEST(LongQueues, HaveSeveralStretchesOfSeveralSlices) {
  const auto check = [](auto arguments_of) {
    for (const Path path : {Path::kCluster, Path::kGlobal}) {
      auto call = arguments_of({.sequences = std::ssize(LongQueues::offsets()) - 1,
                                .tokens = LongQueues::tokens(),
                                .heads = LongQueues::kHeads,
                                .is_varlen = true});
      call.request = {.path = path, .sm_count = LongQueues::kHeads * LongQueues::kPeerGroups};
      const AttentionSchedule schedule = attention_config(call, kH200).schedule;
      EXPECT_EQ(schedule.peer_groups, LongQueues::kPeerGroups);
      EXPECT_GT(schedule.stretches_per_group, 1);
      EXPECT_GT(schedule.slices_per_stretch, 1);
    }
  };
  check(attention_arguments);
  check(attention_backward_arguments);
}

}  // namespace
}  // namespace freenorm::detail
