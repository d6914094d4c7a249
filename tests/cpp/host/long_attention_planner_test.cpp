// The planner turns to the long-KV kernels where it must, and gives them CTAs and room enough.
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "attention_arguments.h"
#include "attention_verdicts.h"
#include "host/attention/planning/planner.h"
#include "imagined_devices.h"

namespace freenorm::detail {
namespace {

// With work for every SM.
constexpr AttentionExtents large(std::int64_t heads) {
  return {.sequences = 64, .tokens = 2048, .heads = heads, .keys = 2048};
}

// Calls `check(arguments)` for each pass.
template <class Check>
void for_each_pass(const AttentionExtents& extents, Check check) {
  check(attention_arguments(extents));
  check(attention_backward_arguments(extents));
}

Plan forward_plan(int heads, const PlanRequest& request, const DeviceFacts& device = kH200) {
  FlashNormAttentionArguments call = attention_arguments(large(heads));
  call.request = request;
  return plan_of(call, device);
}

AttentionExtents draw_extents(int round, std::mt19937& random) {
  const int heads = 1 + round % 8;
  return {.sequences = log_uniform(10, random),
          .tokens = log_uniform(14, random),
          .heads = heads,
          .keys = kKvBlockKeys + log_uniform(14, random),
          .head_size = round % 5 < 2 ? 64 : 128,
          .is_varlen = round % 3 == 0,
          .group = round % 7 == 0 ? heads : 1,
          .has_packed_keys = round % 9 < 4,
          .softmax = round % 11 < 5};
}

TEST(LongAttentionPlanner, TakesEachCallThatTheShortKernelsCannot) {
  using Extents = AttentionExtents;
  for (const Extents& extents :
       {Extents{.keys = 0}, Extents{.keys = 385}, Extents{.heads = 17}, Extents{.head_size = 64},
        Extents{.group = 2}, Extents{.has_packed_keys = true}, Extents{.softmax = true}}) {
    for_each_pass(extents, [&](const auto& call) {
      const Plan plan = plan_of(call);
      EXPECT_TRUE(plan.has_long_keys);
      EXPECT_EQ(plan.tile_rows, kWorkTileRows);
      EXPECT_EQ(plan.tile_columns, extents.head_size);
      EXPECT_TRUE(plan.kernel().starts_with("long-KV attention")) << plan.kernel();
    });
  }
  for_each_pass({}, [](auto call) {
    for (const Window window : {kCausal, Window{.left = 5}}) {
      call.inputs.window = window;
      EXPECT_TRUE(plan_of(call).has_long_keys);
    }
  });
}

TEST(LongAttentionPlanner, LeavesUpToThreeKvBlocksToTheShortBackwardKernel) {
  for (const int keys : {129, 256, 384}) {
    const Plan forward = plan_of(attention_arguments({.keys = keys}));
    EXPECT_TRUE(forward.has_long_keys);
    EXPECT_STREQ(forward.reason, "the kernel takes this shape");
    EXPECT_FALSE(plan_of(attention_backward_arguments({.keys = keys})).has_long_keys);
  }
}

TEST(LongAttentionPlanner, LeavesItOnlyOneKvBlockInFp16) {
  for (const int keys : {128, 129}) {
    const AttentionExtents extents{.keys = keys, .dtype = DType::kFloat16};
    EXPECT_EQ(plan_of(attention_backward_arguments(extents)).has_long_keys, keys > 128);
  }
}

TEST(LongAttentionPlanner, TakesAShortCallWithAMaskOrWithDropout) {
  for_each_pass({}, [](auto call) {
    call.inputs.mask = ReducedMask{.shape = {.keys = call.inputs.k.tokens}};
    EXPECT_TRUE(plan_of(call).has_long_keys);
    call.inputs.mask.reset();
    EXPECT_FALSE(plan_of(call).has_long_keys);
    call.inputs.dropout.rate = 0.1F;
    EXPECT_TRUE(plan_of(call).has_long_keys);
  });
}

TEST(LongAttentionPlanner, PadsEachMultipleOfEightUpTo256AndRefusesOtherHeadSizes) {
  for (int size = 0; size <= 300; ++size) {
    SCOPED_TRACE(size);
    for_each_pass({.keys = 200, .head_size = size}, [&](const auto& call) {
      if (size == 0 || size % 8 != 0 || size > 256) {
        expect_unsupported("the head size is " + std::to_string(size) +
                               "; the attention kernel needs a multiple of 8, up to 256",
                           call);
      } else {
        EXPECT_EQ(plan_of(call).tile_columns, size <= 64 ? 64 : size <= 128 ? 128 : 256);
      }
    });
  }
}

// The kernel's own norms would count the zeros that pad a head.
TEST(LongAttentionPlanner, RunsTheNormsApartFromNarrowHeads) {
  for (const int size : {8, 56, 72, 120}) {
    SCOPED_TRACE(size);
    FlashNormAttentionArguments call = attention_arguments({.head_size = size});
    const AttentionNorms both = call.norms;
    for (int parts = 0; parts < 4; ++parts) {
      call.norms.pre_norm = (parts & 1) != 0 ? both.pre_norm : std::nullopt;
      call.norms.post_norm = (parts & 2) != 0 ? both.post_norm : std::nullopt;
      const AttentionConfig config = attention_config(call, kH200);
      EXPECT_TRUE(config.plan.has_long_keys);
      EXPECT_EQ(config.has_norms_apart, parts != 0);
      EXPECT_EQ(config.transport, Transport::kNone);
    }
    EXPECT_STREQ(plan_of(call).reason,
                 "the head size is not 64 or 128, so the norms run as streaming kernels");
    for (const Path path : {Path::kCluster, Path::kGlobal}) {
      call.request.path = path;
      expect_unsupported("no attention kernel for 2 heads", call);
    }
  }
}

TEST(LongAttentionPlanner, TakesAShortCallOnlyOnRequest) {
  for_each_pass({.heads = 16, .keys = 128, .is_varlen = true}, [](auto call) {
    EXPECT_FALSE(plan_of(call).has_long_keys);
    EXPECT_TRUE(plan_of(call).kernel().starts_with("short-KV attention"));
    call.request.tile_rows = kWorkTileRows;
    EXPECT_TRUE(plan_of(call).has_long_keys);
  });
}

TEST(LongAttentionPlanner, LaysOutPeerGroupsThatFitTheDeviceWithAMailboxForEachCta) {
  std::mt19937 random(0);
  for (const DeviceFacts& device : kHoppers) {
    for (int round = 0; round < 400; ++round) {
      const AttentionExtents extents = draw_extents(round, random);
      const AttentionConfig config = attention_config(attention_arguments(extents), device);
      if (config.is_portable() || config.plan.splits > 1) {
        ASSERT_TRUE(config.has_norms_apart);
        continue;
      }
      ASSERT_EQ(config.has_norms_apart, !can_be_peers(extents.heads, device));
      const int heads = config.has_norms_apart ? 1 : static_cast<int>(extents.heads);
      const int peer_groups = config.plan.ctas / heads;
      ASSERT_GT(peer_groups, 0);
      ASSERT_EQ(config.plan.ctas % heads, 0);
      ASSERT_LE(config.plan.ctas, device.sm_count);
      ASSERT_EQ(config.transport == Transport::kNone, heads == 1);
      if (config.transport == Transport::kCluster) {
        ASSERT_EQ(config.plan.cluster_size, heads);
        ASSERT_LE(peer_groups, device.resident_clusters[heads]);
      } else if (config.transport == Transport::kGlobal) {
        ASSERT_LE(heads, device.most_peers);
        ASSERT_GE(config.mailbox_bytes,
                  config.plan.ctas * sizeof(Mailbox<kForwardMessages * kWorkTileRows>));
      }
      ASSERT_EQ(config.work_tiles.heads, extents.heads / heads);
      ASSERT_EQ(config.queues.groups, peer_groups);
      ASSERT_EQ(config.queues.group_size, heads);
      ASSERT_EQ(config.mailbox_bytes % Workspace::kAlignment, 0);
      ASSERT_EQ(config.plan.workspace_bytes, config.mailbox_bytes + queue_bytes(config.queues));
    }
  }
}

TEST(LongAttentionPlanner, GivesEachHeadItsOwnWorkTilesWithoutANorm) {
  FlashNormAttentionArguments call = attention_arguments(large(40));
  call.norms = {std::nullopt, std::nullopt};
  for (const DeviceFacts& device : {kH200, kFewSms}) {
    const AttentionConfig config = attention_config(call, device);
    EXPECT_EQ(config.plan.path, Path::kOneTile);
    EXPECT_EQ(config.plan.ctas, device.sm_count);
    EXPECT_EQ(config.work_tiles.heads, 40);
  }
}

TEST(LongAttentionPlanner, ExchangesAsItIsAskedToOrAsTheDeviceCan) {
  for (const Path path : {Path::kCluster, Path::kGlobal}) {
    EXPECT_EQ(forward_plan(4, {.path = path}).path, path);
  }
  EXPECT_EQ(forward_plan(4, {}, kNoClusters).path, Path::kGlobal);
  EXPECT_EQ(forward_plan(4, {}, kFewSms).path, Path::kCluster);
}

TEST(LongAttentionPlanner, ExchangesThroughGlobalMemoryAmongMoreHeadsThanAClusterHolds) {
  for (const int heads : {17, 32, 33}) {
    const Plan plan = forward_plan(heads, {});
    EXPECT_EQ(plan.path, Path::kGlobal);
    EXPECT_EQ(plan.ctas, kH200.sm_count / heads * heads);
  }
}

TEST(LongAttentionPlanner, RunsTheNormsApartFromMoreHeadsThanAQuarterOfTheSms) {
  for (const auto& [heads, device] :
       {std::pair{34, kH200}, {133, kH200}, {17, kPartition}, {17, kGreen64}}) {
    FlashNormAttentionArguments call = attention_arguments(large(heads));
    const AttentionConfig config = attention_config(call, device);
    EXPECT_TRUE(config.has_norms_apart);
    EXPECT_EQ(config.transport, Transport::kNone);
    EXPECT_EQ(config.plan.ctas, device.sm_count);
    EXPECT_EQ(config.work_tiles.heads, heads);
    call.request.path = Path::kGlobal;
    expect_unsupported("no attention kernel for " + std::to_string(heads) + " heads", call, device);
  }
}

TEST(LongAttentionPlanner, GoesBackwardAfterAnyTransportWithAWorkTileForEachHeadOfK) {
  AttentionExtents extents = large(40);
  extents.group = 8;
  FlashNormAttentionBackwardArguments call = attention_backward_arguments(extents);
  for (const PlanRequest& request : {PlanRequest{}, PlanRequest{.path = Path::kGlobal},
                                     PlanRequest{.path = Path::kCluster, .cluster_size = 4}}) {
    call.request = request;
    const AttentionConfig config = attention_config(call, kFewSms);
    EXPECT_EQ(config.plan.operation, Operation::kAttentionBackward);
    EXPECT_EQ(config.plan.path, Path::kOneTile);
    EXPECT_EQ(config.plan.ctas, kFewSms.sm_count);
    EXPECT_EQ(config.work_tiles.size(), extents.sequences * 5 * extents.keys / kWorkTileRows);
  }
}

TEST(LongAttentionPlanner, KeepsToARequestedShareOfTheSms) {
  for_each_pass(large(4), [](auto call) {
    for (const int sm_count : {8, 9, 78}) {
      call.request.sm_count = sm_count;
      EXPECT_GT(plan_of(call).ctas, sm_count - 4);
      EXPECT_LE(plan_of(call).ctas, sm_count);
    }
  });
}

TEST(LongAttentionPlanner, RefusesARequestThatNoKernelMatches) {
  for_each_pass(large(4), [](auto call) {
    for (const PlanRequest& request :
         {PlanRequest{.path = Path::kUnfused}, PlanRequest{.path = Path::kLazy},
          PlanRequest{.tile_rows = kTileRows}, PlanRequest{.tile_columns = 64}}) {
      call.request = request;
      expect_unsupported("no attention kernel for 4 heads", call);
    }
  });
}

TEST(LongAttentionPlanner, SaysWhichLimitACallIsPast) {
  const auto expect_refusal = [](const std::string& start, const AttentionExtents& extents) {
    for_each_pass(extents, [&](const auto& call) { expect_unsupported(start, call); });
  };
  const std::string too_long = " has 1072693249 tokens in a row; the long-KV kernel takes at most";
  expect_refusal("q" + too_long, {.sequences = 1, .tokens = kMaxLength + 1, .keys = 400});
  expect_refusal("k" + too_long, {.sequences = 1, .keys = kMaxLength + 1});
  expect_refusal("q has too many tokens", {.tokens = 1 << 28, .heads = 4, .keys = 400});
  expect_refusal("k has too many tokens", {.heads = 4, .keys = 1 << 28});
  for_each_pass({.sequences = 1, .tokens = kMaxLength, .heads = 1, .keys = kMaxLength},
                [](const auto& call) { EXPECT_TRUE(plan_of(call).has_long_keys); });
  for_each_pass({.softmax = true}, [](auto call) {
    call.attended = Heads{&memory[2]};
    expect_unsupported("attended is misaligned", call);
  });
}

// Backward, a token has n and grad_z in 16 bits, and grad_n in 32. The splits' parts are bounded by
// the SMs. See split_planner_test.cpp.
TEST(LongAttentionPlanner, NeedsAWorkspaceThatIsLinearInTheLengths) {
  constexpr std::int64_t kFixedBytes = 4 << 20;
  const auto without_parts = [](const auto& call) {
    const AttentionConfig config = attention_config(call, kH200);
    return config.plan.workspace_bytes - config.splits_bytes;
  };
  for (const std::int64_t length : {1 << 10, 1 << 15, 1 << 20, 1 << 25}) {
    const AttentionExtents extents{
        .sequences = 1, .tokens = length, .heads = 4, .keys = length, .softmax = true};
    EXPECT_LE(without_parts(attention_arguments(extents)), kFixedBytes + length);
    EXPECT_LE(without_parts(attention_backward_arguments(extents)),
              kFixedBytes + length * 4 * (128 * 8 + 5));
  }
}

TEST(LongAttentionPlanner, PlansTheSameWithoutData) {
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    for_each_pass(draw_extents(round, random), [](auto call) {
      const Plan with_data = plan_of(call);
      forget_data(call);
      EXPECT_EQ(plan_of(call).kernel(), with_data.kernel());
      EXPECT_EQ(plan_of(call).workspace_bytes, with_data.workspace_bytes);
    });
  }
}

TEST(LongAttentionPlanner, GoesForwardOnlyIfThereIsSomethingToWrite) {
  EXPECT_EQ(plan_of(attention_arguments({.sequences = 0, .keys = 200})).ctas, 0);
  EXPECT_EQ(plan_of(attention_arguments({.tokens = 0, .keys = 200})).ctas, 0);
  EXPECT_GT(plan_of(attention_arguments({.keys = 0})).ctas, 0);
  EXPECT_GT(plan_of(attention_arguments({.sequences = 0, .keys = 200, .is_varlen = true})).ctas, 0);
}

}  // namespace
}  // namespace freenorm::detail
