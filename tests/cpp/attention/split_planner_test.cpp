// A call with too few work tiles is split, within a bound on its memory, and any other is not.
#include <gtest/gtest.h>

#include <random>

#include "../host/attention_arguments.h"
#include "../host/attention_verdicts.h"
#include "../support/log_uniform.h"
#include "host/attention/planning/planner.h"

namespace freenorm::detail {
namespace {

FlashNormAttentionArguments alone(const AttentionExtents& extents) {
  const FlashNormAttentionArguments call = attention_arguments(extents);
  return {.inputs = call.inputs, .norms = kNothingAround, .output = call.output};
}

TEST(Split, SharesOutARangeInOrderAndWithinIt) {
  for (int size = 0; size < 40; ++size) {
    for (int count = 1; count < 50; ++count) {
      int next = 7;
      for (int index = 0; index < count; ++index) {
        const Range share = Split{index, count}.share_of({7, 7 + size});
        ASSERT_EQ(share.begin, next);
        ASSERT_TRUE(0 <= share.size() && share.size() <= ceil_div(size, count));
        next = share.end;
      }
      ASSERT_EQ(next, 7 + size);
    }
  }
}

TEST(SplitPlanner, LeavesACallWithWorkForEverySmWhole) {
  const AttentionExtents extents{.sequences = 16, .tokens = 2048, .heads = 8, .keys = 2048};
  EXPECT_EQ(plan_of(alone(extents)).splits, 1);
  EXPECT_EQ(plan_of(attention_backward_arguments(extents)).splits, 1);
}

TEST(SplitPlanner, EvensOutTheEndOfAFullGpuOnlyIfThePartsAreSmallBesideQ) {
  const auto splits_of = [](int group) {
    FlashNormAttentionBackwardArguments call =
        attention_backward_arguments({.sequences = 1,
                                      .tokens = 8192,
                                      .heads = std::int64_t{4} * group,
                                      .keys = 8192,
                                      .group = group});
    call.inputs.window = kCausal;
    return plan_of(call).splits;
  };
  EXPECT_EQ(splits_of(1), 1);
  EXPECT_GT(splits_of(8), 1);
}

TEST(SplitPlanner, FillsTheSmsWithTheKeysOfFewQueries) {
  for (const int queries : {1, 16, 17, 128}) {
    const Plan plan =
        plan_of(alone({.sequences = 1, .tokens = queries, .heads = 8, .keys = 16384}));
    EXPECT_EQ(plan.path, queries <= kMostDecodeQueries ? Path::kPortable : Path::kOneTile);
    EXPECT_EQ(plan.ctas, 8 * plan.splits);
    EXPECT_GT(plan.ctas, kH200.sm_count * 3 / 4);
    EXPECT_TRUE(plan.kernel().ends_with(" ways")) << plan.kernel();
  }
}

TEST(SplitPlanner, DecodesInOneWaveIfThatKeepsTheMemoryBusy) {
  const auto ctas_for = [](int sequences) {
    return plan_of(alone({.sequences = sequences, .tokens = 1, .heads = 8, .keys = 4096})).ctas;
  };
  EXPECT_EQ(ctas_for(6), 96);
  EXPECT_EQ(ctas_for(12), 96);
  EXPECT_GT(ctas_for(9), kH200.sm_count);
}

TEST(SplitPlanner, RunsTheNormsApartOnlyIfThePathIsLeftOpen) {
  FlashNormAttentionArguments call = attention_arguments({.sequences = 1, .keys = 16384});
  EXPECT_TRUE(attention_config(call, kH200).has_norms_apart);
  EXPECT_GT(plan_of(call).splits, 1);
  call.request.path = Path::kCluster;
  EXPECT_FALSE(attention_config(call, kH200).has_norms_apart);
  EXPECT_EQ(plan_of(call).splits, 1);
}

TEST(SplitPlanner, SharesOutTheHeadsOfAGroupBeforeTheQueries) {
  const auto splits_of = [](int group) {
    const AttentionExtents extents{
        .sequences = 1, .tokens = 4096, .heads = group, .keys = 1024, .group = group};
    return attention_config(attention_backward_arguments(extents), kH200).splits;
  };
  EXPECT_EQ(splits_of(32), (LongSplits{.of_tokens = 1, .of_heads = 16}));
  EXPECT_EQ(splits_of(4), (LongSplits{.of_tokens = 4, .of_heads = 4}));
  EXPECT_EQ(splits_of(1).of_heads, 1);
  EXPECT_GT(splits_of(1).of_tokens, 8);
}

TEST(SplitPlanner, KeepsThePartsWithinAMebibyteForEachSm) {
  std::mt19937 random(0);
  int split = 0;
  for (int round = 0; round < 2000; ++round) {
    const int group = 1 + round % 7;
    const AttentionExtents extents{.sequences = log_uniform(6, random),
                                   .tokens = log_uniform(16, random),
                                   .heads = group * log_uniform(3, random),
                                   .keys = log_uniform(16, random),
                                   .is_varlen = round % 3 == 0,
                                   .group = group,
                                   .has_packed_keys = round % 4 == 0,
                                   .softmax = true};
    for (const AttentionConfig& config :
         {attention_config(alone(extents), kH200),
          attention_config(attention_backward_arguments(extents), kH200)}) {
      ASSERT_LE(config.splits_bytes, std::size_t{1 << 20} * kH200.sm_count);
      ASSERT_EQ(config.splits_bytes > 0, config.plan.splits > 1);
      ASSERT_EQ(group % config.splits.of_heads, 0);
      split += config.plan.splits > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(split, 500);
}

}  // namespace
}  // namespace freenorm::detail
