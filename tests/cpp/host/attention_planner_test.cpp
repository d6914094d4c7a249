// The attention planner lays out peer groups that can run, and says why where none can.
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "attention/short_keys/shape.h"
#include "attention_arguments.h"
#include "attention_verdicts.h"
#include "host/attention/planning/planner.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

using Call = FlashNormAttentionArguments;

// With work for every SM.
Call large_call(int heads, const PlanRequest& request = {}) {
  Call call = attention_arguments({.sequences = 768, .tokens = 1000, .heads = heads});
  call.request = request;
  return call;
}

// CTAs that wait for each other must be few enough to start together, and have a mailbox each.
void expect_runnable(const AttentionConfig& config, int heads, const DeviceFacts& device) {
  const Plan& plan = config.plan;
  ASSERT_EQ(plan.operation, Operation::kAttention);
  ASSERT_GT(config.schedule.peer_groups, 0);
  ASSERT_GE(config.schedule.gap, 0);
  ASSERT_EQ(plan.ctas, config.schedule.peer_groups * heads);
  ASSERT_EQ(plan.cluster_size, plan.path == Path::kCluster ? heads : 1);
  if (plan.path == Path::kGlobal) {
    ASSERT_EQ(config.transport, Transport::kGlobal);
    ASSERT_LE(heads, device.most_peers);
    ASSERT_LE(plan.ctas, device.sm_count);
    ASSERT_GE(plan.workspace_bytes, queue_bytes(config.queues) +
                                        plan.ctas * sizeof(Mailbox<kForwardMessages * kShortRows>));
    ASSERT_EQ(plan.workspace_bytes % Workspace::kAlignment, 0);
    return;
  }
  ASSERT_EQ(plan.workspace_bytes, queue_bytes(config.queues));
  if (plan.path == Path::kCluster) {
    ASSERT_EQ(config.transport, Transport::kCluster);
    ASSERT_LE(config.schedule.peer_groups, device.resident_clusters[heads]);
  } else {
    ASSERT_EQ(plan.path, Path::kOneTile);
    ASSERT_EQ(config.transport, Transport::kNone);
  }
}

TEST(AttentionPlanner, LaysOutPeerGroupsThatFitTheDevice) {
  std::mt19937 random(0);
  for (const DeviceFacts& device : kHoppers) {
    for (int i = 0; i < 400; ++i) {
      const int heads = 1 + i % kMaxHeads;
      const Call call = attention_arguments({.sequences = log_uniform(14, random),
                                             .tokens = log_uniform(16, random),
                                             .heads = heads,
                                             .keys = log_uniform(7, random),
                                             .is_varlen = i % 3 == 0});
      const AttentionConfig config = attention_config(call, device);
      ASSERT_NO_FATAL_FAILURE(expect_runnable(config, heads, device));
      ASSERT_EQ(config.has_norms_apart, !can_be_peers(heads, device));
      ASSERT_EQ(config.transport == Transport::kNone, heads == 1 || config.has_norms_apart);
    }
  }
}

TEST(AttentionPlanner, ExchangesOnlyForANorm) {
  Call call = large_call(4);
  call.normalized.reset();
  call.norms = {Norm{}, std::nullopt};
  EXPECT_NE(plan_of(call).path, Path::kOneTile);
  call.norms = {std::nullopt, Norm{}};
  EXPECT_NE(plan_of(call).path, Path::kOneTile);
  call.norms = {std::nullopt, std::nullopt};
  EXPECT_EQ(plan_of(call).path, Path::kOneTile);
  EXPECT_EQ(plan_of(call).ctas, kH200.sm_count);
}

// Clusters of four leave 12 SMs idle.
TEST(AttentionPlanner, PrefersClustersWhereItsMessagesWouldQueueBehindTheSavedRows) {
  Call call = large_call(4);
  EXPECT_EQ(plan_of(call).path, Path::kCluster);
  call.normalized.reset();
  EXPECT_EQ(plan_of(call).path, Path::kGlobal);
}

TEST(AttentionPlanner, UsesTheOnlyTransportThatADeviceHas) {
  EXPECT_EQ(plan_of(large_call(4), kNoClusters).path, Path::kGlobal);
  EXPECT_EQ(plan_of(large_call(4), kGreen16InPairs).path, Path::kGlobal);
  EXPECT_EQ(plan_of(large_call(8), kGreen16).path, Path::kCluster);
  EXPECT_EQ(plan_of(large_call(4), kFewSms).path, Path::kCluster);
}

TEST(AttentionPlanner, FillsTheDeviceOnTheRequestedPath) {
  for (int heads = 2; heads <= kMaxHeads; ++heads) {
    for (const Path path : {Path::kCluster, Path::kGlobal}) {
      const AttentionConfig config = attention_config(large_call(heads, {.path = path}), kH200);
      expect_runnable(config, heads, kH200);
      EXPECT_EQ(config.plan.path, path);
      EXPECT_STREQ(config.plan.reason, "it was requested");
      EXPECT_EQ(config.schedule.peer_groups,
                path == Path::kCluster ? kH200.resident_clusters[heads] : kH200.sm_count / heads);
    }
  }
}

TEST(AttentionPlanner, KeepsToARequestedShareOfTheSms) {
  for (const int sm_count : {8, 9, 78}) {
    for (const int heads : {1, 3, 8}) {
      const int ctas = plan_of(large_call(heads, {.sm_count = sm_count})).ctas;
      EXPECT_GT(ctas, 0);
      EXPECT_LE(ctas, sm_count);
    }
  }
}

TEST(AttentionPlanner, HonoursARequestedClusterSizeAndTile) {
  EXPECT_EQ(plan_of(large_call(4, {.cluster_size = 4})).path, Path::kCluster);
  EXPECT_EQ(plan_of(large_call(4, {.cluster_size = 1})).path, Path::kGlobal);
  const Plan plan = plan_of(large_call(4, {Path::kFused, kTileRows, kHeadSize}));
  EXPECT_EQ(plan.tile_rows, kTileRows);
  EXPECT_EQ(plan.tile_columns, kHeadSize);
}

TEST(AttentionPlanner, RunsTheNormsApartFromHeadsThatCannotBePeers) {
  for (const Path path : {Path::kFastest, Path::kFused}) {
    for (const AttentionConfig& config :
         {attention_config(large_call(12, {.path = path}), kFewSms),
          attention_config(large_call(12, {.path = path, .sm_count = 8}), kH200)}) {
      EXPECT_TRUE(config.has_norms_apart);
      EXPECT_EQ(config.plan.path, Path::kOneTile);
      EXPECT_FALSE(config.plan.has_long_keys);
      EXPECT_EQ(config.plan.ctas, 12);
      EXPECT_EQ(config.queues.kinds, 12);
      EXPECT_TRUE(std::string(config.plan.reason).ends_with("the norms run as streaming kernels"));
    }
  }
  Call call = large_call(12, {.sm_count = 8});
  call.normalized.reset();
  call.norms = {std::nullopt, std::nullopt};
  EXPECT_FALSE(attention_config(call, kH200).has_norms_apart);
  EXPECT_EQ(plan_of(call).ctas, 12);
}

TEST(AttentionPlanner, RefusesATransportForHeadsThatCannotBePeers) {
  for (const Path path : {Path::kOneTile, Path::kCluster, Path::kGlobal}) {
    expect_unsupported("no attention kernel for 12 heads on 9 SMs", large_call(12, {.path = path}),
                       kFewSms);
    expect_unsupported("no attention kernel for 12 heads on 8 SMs",
                       large_call(12, {.path = path, .sm_count = 8}));
  }
}

TEST(AttentionPlanner, TakesAClusterOfMoreThanEightCtasOnlyOnRequest) {
  for (int heads = 9; heads <= kMaxHeads; ++heads) {
    EXPECT_EQ(plan_of(large_call(heads)).path, Path::kGlobal);
    EXPECT_EQ(plan_of(large_call(heads, {.path = Path::kFused})).path, Path::kGlobal);
    EXPECT_EQ(plan_of(large_call(heads, {.path = Path::kCluster})).cluster_size, heads);
    EXPECT_EQ(plan_of(large_call(heads, {.cluster_size = heads})).path, Path::kCluster);
  }
}

TEST(AttentionPlanner, DividesOnlyALongQueueAndCutsOnlyFewSequences) {
  const auto schedule = [](std::int64_t sequences, std::int64_t tokens) {
    const Call call = attention_arguments({.sequences = sequences, .tokens = tokens, .heads = 4});
    return attention_config(call, kH200).schedule;
  };
  EXPECT_EQ(schedule(30, 200).units(), 1);
  EXPECT_EQ(schedule(768, 1000).stretches_per_group, 1);
  EXPECT_GT(schedule(768, 1000).slices_per_stretch, 1);
  EXPECT_GT(schedule(2, 384000).stretches_per_group, 1);
  EXPECT_EQ(schedule(2, 384000).slices_per_stretch, 1);
}

TEST(AttentionPlanner, RefusesARequestThatNoKernelMatches) {
  const std::string refusal = "no attention kernel for 4 heads";
  for (const PlanRequest& request :
       {PlanRequest{.path = Path::kUnfused}, PlanRequest{.path = Path::kOneTile},
        PlanRequest{.path = Path::kLazy}, PlanRequest{.tile_rows = 8},
        PlanRequest{.tile_columns = 256}, PlanRequest{.cluster_size = 2}}) {
    expect_unsupported(refusal, large_call(4, request));
  }
  expect_unsupported(refusal, large_call(4, {.path = Path::kCluster}), kNoClusters);
  expect_unsupported(refusal, large_call(4, {.path = Path::kGlobal}), kFewSms);
  EXPECT_EQ(status_of([] { plan_of(large_call(4, {.sm_count = -1})); }).code,
            StatusCode::kInvalidArgument);
}

TEST(AttentionPlanner, StartsNoMorePeerGroupsThanCanHaveATile) {
  const auto peer_groups = [](const AttentionExtents& extents) {
    return attention_config(attention_arguments(extents), kH200).schedule.peer_groups;
  };
  EXPECT_EQ(peer_groups({.sequences = 1, .tokens = kTileRows}), 1);
  EXPECT_LE(peer_groups({.sequences = 3, .tokens = kTileRows + 1}), 6);
  EXPECT_LE(peer_groups({.sequences = 1000, .tokens = 2, .is_varlen = true}), 2);
}

TEST(AttentionPlanner, LaunchesNothingIfThereIsNothingToWrite) {
  for (const AttentionExtents& extents :
       {AttentionExtents{.sequences = 0}, AttentionExtents{.tokens = 0},
        AttentionExtents{.tokens = 0, .is_varlen = true},
        AttentionExtents{.sequences = 0, .tokens = 0, .is_varlen = true}}) {
    for (const DeviceFacts& device : {kH200, kNoClusters}) {
      const Plan plan = plan_of(attention_arguments(extents), device);
      EXPECT_EQ(plan.ctas, 0);
      EXPECT_EQ(plan.workspace_bytes, 0);
    }
  }
}

TEST(AttentionPlanner, LaunchesAPeerGroupToZeroTokensThatNoSequenceHas) {
  EXPECT_GT(plan_of(attention_arguments({.sequences = 0, .is_varlen = true})).ctas, 0);
}

TEST(AttentionPlanner, PlansTheSameWithoutData) {
  for (const int sequences : {0, 5, 1000}) {
    Call call = attention_arguments({.sequences = sequences, .tokens = 300, .is_varlen = true});
    const Plan with_data = plan_of(call, kNoClusters);
    forget_data(call);
    EXPECT_EQ(plan_of(call, kNoClusters).kernel(), with_data.kernel());
    EXPECT_EQ(plan_of(call, kNoClusters).workspace_bytes, with_data.workspace_bytes);
  }
}

TEST(AttentionPlanner, TellsTheScheduleOfTheSequences) {
  Call call = attention_arguments({.sequences = 3, .tokens = 50});
  const Sequences dense = attention_config(call, kH200).schedule.sequences;
  EXPECT_FALSE(dense.is_varlen());
  EXPECT_EQ(dense.count, 3);
  EXPECT_EQ(dense.rows, 50);
  call = attention_arguments({.sequences = 3, .tokens = 50, .is_varlen = true});
  for (const IndexType type : {IndexType::kInt32, IndexType::kInt64}) {
    call.inputs.q_offsets = Offsets{&memory[8], type, 4};
    const Sequences packed = attention_config(call, kH200).schedule.sequences;
    EXPECT_EQ(packed.offsets, &memory[8]);
    EXPECT_EQ(packed.has_int64_offsets, type == IndexType::kInt64);
    EXPECT_EQ(packed.count, 3);
    EXPECT_EQ(packed.rows, 50);
  }
}

TEST(AttentionPlanner, SaysWhichLimitOfTheKernelACallIsPast) {
  expect_unsupported("the head size is 264; the attention kernel needs a multiple of 8, up to 256",
                     attention_arguments({.head_size = 264}));
  expect_unsupported("there are 0 heads; the attention kernel needs at least 1", large_call(0));
}

TEST(AttentionPlanner, NamesATensorThatTheCopyEngineCannotReach) {
  const auto check = [](auto spoil) {
    const auto expect_named = [&](const std::string& name, auto view_of) {
      Call call = attention_arguments({});
      spoil(view_of(call));
      expect_unsupported(name + " is misaligned or too spread out", call);
    };
    expect_named("q", [](Call& c) -> auto& { return c.inputs.q; });
    expect_named("k", [](Call& c) -> auto& { return c.inputs.k; });
    expect_named("v", [](Call& c) -> auto& { return c.inputs.v; });
    expect_named("output", [](Call& c) -> auto& { return c.output; });
    expect_named("normalized", [](Call& c) -> auto& { return c.normalized.emplace(c.output); });
  };
  check([](auto& view) { view.data = &memory[2]; });
  check([](auto& view) { view.head_stride += 4; });
  check([](auto& view) { view.token_stride += 4; });
  check([](auto& view) { view.batch_stride += 4; });
  check([](auto& view) { view.batch_stride = std::int64_t{1} << 39; });
}

TEST(AttentionPlanner, IgnoresTheStrideOfADimensionOfOne) {
  Call call = attention_arguments({.sequences = 1, .tokens = 1, .heads = 1});
  call.inputs.q.batch_stride = call.inputs.q.token_stride = call.inputs.q.head_stride = 1;
  EXPECT_EQ(plan_of(call).ctas, 1);
}

}  // namespace
}  // namespace freenorm::detail
