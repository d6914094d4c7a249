// Attention's backward pass has the peer groups of its forward pass, and a workspace that their
// number bounds.
#include <gtest/gtest.h>

#include <bit>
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

using Call = FlashNormAttentionBackwardArguments;

// What a head leaves for one gradient: two sums over its keys for each stretch, or each warp's over
// its columns for each slice.
constexpr std::size_t kKeyBytes = sizeof(float) * 2 * kKvBlockKeys * kHeadSize;
constexpr std::size_t kParameterBytes = sizeof(float) * kWarpsPerGroup * kHeadSize;
// A queue has at most 4 stretches and 16 slices.
constexpr std::size_t kMostBytesPerCta = 4 * (2 * kKeyBytes) + 16 * (3 * kParameterBytes) +
                                         sizeof(Mailbox<kForwardMessages * kShortRows>) +
                                         2 * Workspace::kAlignment;

// With work for every SM.
Call large_call(int heads, const PlanRequest& request = {}) {
  Call call = attention_backward_arguments({.sequences = 768, .tokens = 1000, .heads = heads});
  call.request = request;
  return call;
}

TEST(AttentionBackwardPlanner, LaysOutThePeerGroupsOfTheForwardPassInAWorkspaceThatTheSmsBound) {
  std::mt19937 random(0);
  for (const DeviceFacts& device : kHoppers) {
    for (int i = 0; i < 400; ++i) {
      const AttentionExtents extents{.sequences = log_uniform(14, random),
                                     .tokens = log_uniform(16, random),
                                     .heads = 1 + i % kMaxHeads,
                                     .keys = log_uniform(7, random),
                                     .is_varlen = i % 3 == 0};
      FlashNormAttentionArguments inference = attention_arguments(extents);
      inference.normalized.reset();
      const AttentionConfig forward = attention_config(inference, device);
      if (forward.has_norms_apart) {
        continue;  // It has no peer groups.
      }
      const AttentionConfig config =
          attention_config(attention_backward_arguments(extents), device);
      ASSERT_EQ(config.plan.operation, Operation::kAttentionBackward);
      ASSERT_FALSE(config.plan.has_long_keys);
      ASSERT_EQ(config.plan.path, forward.plan.path);
      ASSERT_EQ(config.plan.ctas, forward.plan.ctas);
      ASSERT_EQ(config.plan.cluster_size, forward.plan.cluster_size);
      ASSERT_EQ(config.transport, forward.transport);
      ASSERT_EQ(config.schedule.peer_groups, forward.schedule.peer_groups);
      ASSERT_EQ(config.mailbox_bytes, forward.mailbox_bytes);
      ASSERT_LE(config.plan.workspace_bytes, device.sm_count * kMostBytesPerCta);
    }
  }
}

TEST(AttentionBackwardPlanner, NeedsNoMoreWorkspaceForMoreTokensOrSequences) {
  const auto bytes = [](const AttentionExtents& extents) {
    return plan_of(attention_backward_arguments(extents)).workspace_bytes;
  };
  const std::size_t of_many = bytes({.sequences = 2048, .tokens = 1000, .heads = 4});
  EXPECT_EQ(bytes({.sequences = 1 << 24, .tokens = 1, .heads = 4}), of_many);
  EXPECT_EQ(bytes({.sequences = 1 << 24, .tokens = 1 << 30, .heads = 4, .is_varlen = true}),
            of_many);
  // A long sequence is cut more often, and each cut leaves parts of dk and dv.
  const std::size_t of_one = bytes({.sequences = 1, .tokens = 1 << 20, .heads = 4});
  EXPECT_EQ(bytes({.sequences = 1, .tokens = kMaxExtent, .heads = 4}), of_one);
  EXPECT_LE(of_one, 4 * of_many);
}

TEST(AttentionBackwardPlanner, TakesTheLongKvKernelForHeadsThatCannotBePeers) {
  for (const Path path : {Path::kFastest, Path::kFused}) {
    EXPECT_TRUE(plan_of(large_call(12, {.path = path}), kFewSms).has_long_keys);
    EXPECT_TRUE(plan_of(large_call(12, {.path = path, .sm_count = 8})).has_long_keys);
  }
  Call call = large_call(12);
  remove_pre_norm(call);
  remove_post_norm(call);
  EXPECT_FALSE(plan_of(call, kFewSms).has_long_keys);
}

TEST(AttentionBackwardPlanner, HasAlignedPartsForTheWantedGradientsOnly) {
  for (const Path path : {Path::kCluster, Path::kGlobal}) {
    for (int wanted = 0; wanted < 64; ++wanted) {
      Call call = large_call(3, {.path = path});
      keep_gradients(call, wanted);
      const std::size_t of_keys = std::popcount(wanted & 0b000110U);
      const std::size_t of_parameters = std::popcount(wanted & 0b111000U);
      const AttentionConfig config = attention_config(call, kH200);
      ASSERT_EQ(config.plan.path, path);
      ASSERT_EQ(config.mailbox_bytes > 0, path == Path::kGlobal);
      ASSERT_EQ(config.key_parts_bytes,
                kKeyBytes * config.plan.ctas * config.schedule.stretches_per_group);
      ASSERT_EQ(config.parameter_parts_bytes,
                kParameterBytes * config.plan.ctas * config.schedule.units());
      for (const std::size_t bytes :
           {config.mailbox_bytes, config.key_parts_bytes, config.parameter_parts_bytes}) {
        ASSERT_EQ(bytes % Workspace::kAlignment, 0);
      }
      ASSERT_EQ(config.plan.workspace_bytes, config.mailbox_bytes + queue_bytes(config.queues) +
                                                 of_keys * config.key_parts_bytes +
                                                 of_parameters * config.parameter_parts_bytes);
    }
  }
}

TEST(AttentionBackwardPlanner, KeepsToARequestedShareOfTheSms) {
  for (const int sm_count : {8, 9, 78}) {
    for (const int heads : {1, 3, 8}) {
      const Plan plan = plan_of(large_call(heads, {.sm_count = sm_count}));
      EXPECT_GT(plan.ctas, 0);
      EXPECT_LE(plan.ctas, sm_count);
      EXPECT_LE(plan.workspace_bytes, sm_count * kMostBytesPerCta);
    }
  }
}

TEST(AttentionBackwardPlanner, ExchangesOnlyForANorm) {
  for (const auto remove : {remove_pre_norm, remove_post_norm}) {
    Call call = large_call(4);
    remove(call);
    EXPECT_NE(plan_of(call).path, Path::kOneTile);
    remove_pre_norm(call);
    remove_post_norm(call);
    EXPECT_EQ(plan_of(call).path, Path::kOneTile);
  }
}

TEST(AttentionBackwardPlanner, NeedsNoPeerGroupsAndNoWorkspaceWithoutTokens) {
  for (const AttentionExtents& extents :
       {AttentionExtents{.sequences = 0}, AttentionExtents{.tokens = 0},
        AttentionExtents{.tokens = 0, .is_varlen = true}}) {
    const Plan plan = plan_of(attention_backward_arguments(extents), kNoClusters);
    EXPECT_EQ(plan.ctas, 0);
    EXPECT_EQ(plan.workspace_bytes, 0);
  }
}

TEST(AttentionBackwardPlanner, PlansTheSameWithoutData) {
  for (const int sequences : {0, 5, 1000}) {
    Call call =
        attention_backward_arguments({.sequences = sequences, .tokens = 300, .is_varlen = true});
    const Plan with_data = plan_of(call);
    forget_data(call);
    EXPECT_EQ(plan_of(call).kernel(), with_data.kernel());
    EXPECT_EQ(plan_of(call).workspace_bytes, with_data.workspace_bytes);
  }
}

TEST(AttentionBackwardPlanner, DescribesABackwardKernel) {
  EXPECT_NE(plan_of(large_call(4)).kernel().find("backward"), std::string::npos);
}

TEST(AttentionBackwardPlanner, SaysWhyNoKernelTakesACall) {
  expect_unsupported("the head size is 264", attention_backward_arguments({.head_size = 264}));
  expect_unsupported("there are 0 heads", large_call(0));
  expect_unsupported("no attention kernel for 4 heads", large_call(4, {.path = Path::kUnfused}));
  for (const Path path : {Path::kCluster, Path::kGlobal}) {
    expect_unsupported("no attention kernel for 12 heads on 9 SMs", large_call(12, {.path = path}),
                       kFewSms);
  }
}

TEST(AttentionBackwardPlanner, NamesATensorThatIsMisaligned) {
  const auto check = [](auto spoil) {
    const auto expect_named = [&](const std::string& name, auto view_of) {
      Call call = attention_backward_arguments({});
      spoil(view_of(call));
      expect_unsupported(name + " is misaligned or too spread out", call);
    };
    expect_named("q", [](Call& c) -> auto& { return c.inputs.q; });
    expect_named("grad_output", [](Call& c) -> auto& { return c.grad_output; });
    expect_named("normalized", [](Call& c) -> auto& { return c.normalized.value(); });
    expect_named("gradients.q", [](Call& c) -> auto& { return c.gradients.q.value(); });
    expect_named("gradients.k", [](Call& c) -> auto& { return c.gradients.k.value(); });
    expect_named("gradients.v", [](Call& c) -> auto& { return c.gradients.v.value(); });
  };
  check([](auto& view) { view.data = &memory[2]; });
  check([](auto& view) { view.token_stride += 4; });
}

}  // namespace
}  // namespace freenorm::detail
