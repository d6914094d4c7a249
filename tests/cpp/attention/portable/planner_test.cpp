// When attention takes the portable kernels, and how those divide their work.
#include <gtest/gtest.h>

#include "../../host/attention_arguments.h"
#include "../../host/attention_verdicts.h"

namespace freenorm::detail {
namespace {

template <class Check>
void for_each_pass(const AttentionExtents& extents, Check check) {
  check(attention_arguments(extents));
  check(attention_backward_arguments(extents));
}

AttentionConfig forward_config(const AttentionExtents& extents) {
  return attention_config(attention_arguments(extents), kA100);
}

TEST(PortablePlanner, TakesOtherGpusWideHeadsAndRequests) {
  for_each_pass({.sequences = 500}, [](auto call) {
    EXPECT_NE(plan_of(call).path, Path::kPortable);
    EXPECT_EQ(plan_of(call, kA100).path, Path::kPortable);
    EXPECT_STREQ(plan_of(call, kA100).reason, "the other kernels need a Hopper GPU");
    call.request.path = Path::kCluster;
    expect_unsupported("no attention kernel for 2 heads", call, kA100);
    call.request.path = Path::kPortable;
    EXPECT_TRUE(plan_of(call).kernel().starts_with("portable attention"));
  });
  for_each_pass({.sequences = 500, .head_size = 136}, [](const auto& call) {
    EXPECT_STREQ(plan_of(call).reason, "the other kernels take heads up to 128");
  });
}

TEST(PortablePlanner, EveryShapeFitsTheLeastSharedMemory) {
  using enum PortablePass;
  for (const PortablePass pass : {kForward, kBlock, kQueryGradients, kKeyGradients}) {
    for (int size = 8; size <= kLargestHead; size += 8) {
      const PortableShape shape = PortableShape::of(pass, size);
      EXPECT_TRUE(size <= shape.size && (shape.size < 2 * size || shape.size == 64));
      EXPECT_LE(shape.shared_bytes(kMostHeadsPerCta), 99 * 1024);
    }
  }
}

TEST(PortablePlanner, ACtaTakesAllHeadsWhereTheTokensFillTheGpu) {
  const AttentionConfig many =
      forward_config({.sequences = 768, .tokens = 500, .heads = 4, .keys = 128});
  EXPECT_FALSE(many.has_norms_apart);
  EXPECT_EQ(many.by_query.heads_per_cta, 4);
  EXPECT_EQ(many.plan.ctas, 768 * 8);
  EXPECT_EQ(many.plan.workspace_bytes, 0);

  const AttentionConfig few =
      forward_config({.sequences = 1, .tokens = 4096, .heads = 16, .keys = 4096});
  EXPECT_TRUE(few.has_norms_apart);
  EXPECT_EQ(few.plan.ctas, 32 * 16);
  EXPECT_TRUE(forward_config({.sequences = 9999, .heads = kMostHeadsPerCta + 1}).has_norms_apart);
}

TEST(PortablePlanner, ACtaWithFewKeysTakesSeveralHeadsWhileTheGpuStaysFull) {
  const auto heads_per_cta = [](const AttentionExtents& extents) {
    const PortableGrid grid =
        attention_config(attention_backward_arguments(extents), kA100).by_query;
    EXPECT_EQ(grid.heads_per_cta * grid.work_tiles.heads, extents.heads);
    return grid.heads_per_cta;
  };
  EXPECT_EQ(heads_per_cta({.sequences = 768, .tokens = 500, .heads = 8, .keys = 128}), 4);
  EXPECT_EQ(heads_per_cta({.sequences = 768, .tokens = 500, .heads = 6, .keys = 128}), 2);
  EXPECT_EQ(heads_per_cta({.sequences = 768, .tokens = 500, .heads = 8, .keys = 1024}), 1);
  EXPECT_EQ(heads_per_cta({.sequences = 8, .tokens = 500, .heads = 8, .keys = 128}), 1);
}

TEST(PortablePlanner, SplitsALongSideOnlyToFillTheGpu) {
  EXPECT_EQ(forward_config({.sequences = 1, .tokens = 17, .heads = 8, .keys = 1 << 20}).plan.ctas,
            216);
  EXPECT_EQ(forward_config({.sequences = 1, .tokens = 17, .heads = 8, .keys = 1024}).plan.ctas, 16);
  EXPECT_EQ(
      forward_config({.sequences = 64, .tokens = 17, .heads = 8, .keys = 1 << 20}).by_query.splits,
      1);

  const AttentionConfig backward = attention_config(
      attention_backward_arguments({.sequences = 1, .tokens = 1 << 20, .keys = 128}), kA100);
  EXPECT_EQ(backward.by_key.splits, 54);
  EXPECT_EQ(backward.by_query.splits, 1);
}

TEST(PortablePlanner, TheSplitsNeedAtMostATileOfEachResultForEachResidentCta) {
  constexpr std::size_t kMostBytes = std::size_t{2} * 108 * 2 * 64 * 1024;
  for (int seed = 0; seed < 2000; ++seed) {
    const AttentionExtents extents{.sequences = 1 + seed % 5,
                                   .tokens = 1 + seed * seed % 9973,
                                   .heads = std::int64_t{2} * (1 + seed % 3),
                                   .keys = 1 + seed * 37 % 99991,
                                   .head_size = std::int64_t{8} * (1 + seed % 32),
                                   .is_varlen = seed % 7 < 3,
                                   .group = 1 + seed % 2,
                                   .has_packed_keys = seed % 11 < 5,
                                   .softmax = true};
    for_each_pass(extents, [&](const auto& call) {
      ASSERT_LE(attention_config(call, kA100).splits_bytes, kMostBytes) << seed;
    });
  }
}

TEST(PortablePlanner, RefusesMoreCtasThanAGridHas) {
  auto call = attention_backward_arguments(
      {.sequences = 1 << 29, .heads = 2, .keys = 0, .is_varlen = true});
  call.inputs.k.batch = call.inputs.v.batch = 1;
  expect_unsupported("there are 536870912 sequences", call, kA100);
}

}  // namespace
}  // namespace freenorm::detail
