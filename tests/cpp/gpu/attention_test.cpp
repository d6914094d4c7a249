// gdpa and flash_norm_attention on a GPU, through the public interface.
#include <gtest/gtest.h>

#include <vector>

#include "../attention/attention_call.h"
#include "../attention/attention_paths.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

class AttentionOnGpu : public OnEachAttentionPath<kGdpa, kNormAttention> {
 protected:
  void check(const AttentionSetting& setting) {
    AttentionCall call(setting.on(GetParam()), random_);
    ASSERT_NO_FATAL_FAILURE(run(call));
    call.check_results();
  }
};

TEST_P(AttentionOnGpu, TakesDenseSequencesInBf16) { check({}); }
TEST_P(AttentionOnGpu, TakesDenseSequencesInFp16) { check({.dtype = DType::kFloat16}); }
TEST_P(AttentionOnGpu, TakesVarlenSequencesAndZeroesTheirPadding) { check(jagged_setting()); }

TEST_P(AttentionOnGpu, TakesInt64OffsetsOnEverySm) {
  AttentionSetting setting = jagged_setting();
  setting.peer_groups = 0;
  setting.dtype = DType::kFloat16;
  setting.index_type = IndexType::kInt64;
  check(setting);
}

TEST_P(AttentionOnGpu, PassesOverEmptySequences) {
  check({.tokens = 130, .offsets = {0, 0, 1, 1, 130, 130}});
}

TEST_P(AttentionOnGpu, ZeroesTheOutputIfNoSequenceHasAToken) {
  check({.tokens = 70, .offsets = {0}});
  check({.tokens = 70, .offsets = {20, 20, 20}});
}

TEST_P(AttentionOnGpu, WrapsItsPipelinesManyTimes) {
  check({.heads = 2, .keys = 8, .batch = 70, .tokens = 1});
  check({.heads = 2, .keys = 8, .batch = 1, .tokens = 1025, .peer_groups = 1});
}

TEST_P(AttentionOnGpu, ClaimsSeveralSlicesOfSeveralStretches) { check(long_queues_setting()); }

TEST_P(AttentionOnGpu, ClaimsSeveralSlicesOfDenseSequences) {
  check({.heads = 2, .keys = 8, .batch = 11, .tokens = 590});
}

TEST_P(AttentionOnGpu, TakesAnyNumberOfKeys) {
  for (const int keys : {1, 64, 65, 128}) {
    SCOPED_TRACE(testing::Message() << keys << " keys");
    check({.heads = 2, .keys = keys, .batch = 2, .tokens = 70, .dtype = DType::kFloat16});
  }
}

TEST_P(AttentionOnGpu, TakesManyHeads) {
  // A cluster of more than 8 CTAs does not fit every Hopper GPU.
  for (const int heads : {5, GetParam() == Path::kCluster ? 8 : 16}) {
    SCOPED_TRACE(testing::Message() << heads << " heads");
    check({.heads = heads, .keys = 16, .batch = 2, .tokens = 70});
  }
}

TEST_P(AttentionOnGpu, FollowsTheStridesOfEachTensor) {
  check({.tokens = 70, .input_order = HeadOrder::kBeforeTokens});
  check({.tokens = 70, .result_order = HeadOrder::kBeforeTokens});
  check({.tokens = 160, .offsets = {2, 5, 133}, .result_order = HeadOrder::kBeforeTokens});
}

TEST_P(AttentionOnGpu, SharesKeysThroughAStrideOfZero) {
  check({.tokens = 70, .shares_keys = true});
}

TEST_P(AttentionOnGpu, AGraphFollowsNewOffsets) {
  const AttentionSetting setting{.tokens = 260, .offsets = {0, 5, 133, 260}};
  AttentionCall call(setting.on(GetParam()), random_);
  ASSERT_NO_FATAL_FAILURE(run(call, Launch::kInGraph, [&] {
    call.check_results();
    call.renew({10, 210, 210, 233});
  }));
  call.check_results();
}

INSTANTIATE_TEST_SUITE_P(EachPath, AttentionOnGpu, each_attention_path(), name_of_attention_path);

class NormAttentionOnGpu : public OnHopper {
 protected:
  void check(const AttentionSetting& setting) {
    AttentionCall call(setting, random_);
    ASSERT_NO_FATAL_FAILURE(kNormAttention.run_guarded(call.arguments()));
    call.check_results();
  }
};

TEST_F(NormAttentionOnGpu, AppliesEachActivationToTheScaledScore) {
  for (const Definition& definition : definitions_with_identity()) {
    SCOPED_TRACE(definition.name);
    AttentionSetting setting = small_setting().alone();
    setting.activation = definition.activation;
    setting.scale = -0.15F;
    check(setting);
  }
}

TEST_F(NormAttentionOnGpu, LeavesOutAnyOfItsNormsAndResiduals) {
  for (int parts = 0; parts < 16; ++parts) {
    SCOPED_TRACE(testing::Message() << "parts " << parts);
    check(small_setting().with_parts(parts));
  }
}

TEST_F(NormAttentionOnGpu, RunsWithOrWithoutParametersAndSavedTensors) {
  for (const bool has_affine : {false, true}) {
    for (const bool saves : {false, true}) {
      SCOPED_TRACE(testing::Message() << "parameters " << has_affine << ", saving " << saves);
      AttentionSetting setting = small_setting();
      setting.has_pre_gain = setting.has_pre_bias = setting.has_post_gain = has_affine;
      setting.saves_for_backward = saves;
      check(setting);
    }
  }
}

TEST_F(NormAttentionOnGpu, TakesRmsNormAsItsPreNorm) {
  AttentionSetting setting = small_setting();
  setting.pre_norm = NormKind::kRms;
  check(setting);
}

TEST_F(NormAttentionOnGpu, NormalizesOneHeadWithoutAnExchange) {
  AttentionSetting setting = small_setting();
  setting.path = Path::kOneTile;
  setting.heads = 1;
  check(setting);
}

TEST_F(NormAttentionOnGpu, LosesNothingToALargeMean) {
  AttentionSetting setting = small_setting();
  setting.q_mean = 256;
  setting.outer_residual = false;  // Its rounding would hide every other error.
  check(setting);
}

TEST_F(NormAttentionOnGpu, SucceedsWithNothingToWrite) {
  const AttentionCall call(small_setting().alone(), random_);
  GdpaArguments no_tokens = call.gdpa_arguments();
  no_tokens.inputs.q.tokens = no_tokens.output.tokens = 0;
  EXPECT_EQ(gdpa(no_tokens, {}, nullptr).message, "");
  const Heads none{.batch = 0, .tokens = 8, .heads = 2, .head_size = kAttentionHeadSize};
  EXPECT_EQ(
      flash_norm_attention({.inputs = {none, none, none}, .output = none}, {}, nullptr).message,
      "");
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

using AttentionRefusalOnGpu = OnGpu;

TEST_F(AttentionRefusalOnGpu, ACallThatTheKernelCannotTakeWritesNothing) {
  const AttentionCall call({.heads = 1, .batch = 1, .tokens = 8}, random_);
  GuardedMatrix output(8, kAttentionHeadSize);
  GdpaArguments arguments = call.gdpa_arguments();
  arguments.output.data = output.view().data;
  arguments.output.token_stride = output.view().row_stride;
  AttentionInputs& inputs = arguments.inputs;
  inputs.q.head_size = inputs.k.head_size = inputs.v.head_size = arguments.output.head_size = 100;
  Plan plan;
  EXPECT_EQ(plan_gdpa(arguments, plan).code, StatusCode::kUnsupported);
  EXPECT_EQ(gdpa(arguments, {}, nullptr).code, StatusCode::kUnsupported);
  EXPECT_EQ(flash_norm_attention({.inputs = inputs, .output = arguments.output}, {}, nullptr).code,
            StatusCode::kUnsupported);
  output.download();
  EXPECT_EQ(output.elements_written(), 0);
}

TEST_F(NormAttentionOnGpu, RefusesAWorkspaceThatIsTooSmall) {
  const AttentionCall call({.path = Path::kGlobal}, random_);
  EXPECT_EQ(flash_norm_attention(call.arguments(), {}, nullptr).code, StatusCode::kInvalidArgument);
}

}  // namespace
}  // namespace freenorm
