// gdpa_backward and flash_norm_attention_backward on a GPU, through the public interface.
#include <gtest/gtest.h>

#include <vector>

#include "../attention/attention_backward_call.h"
#include "../attention/attention_paths.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

// The first and the last peer group also have a short sequence.
AttentionSetting one_long_sequence() {
  return {.heads = 2, .keys = 24, .tokens = 1100, .offsets = {0, 7, 1090, 1100}, .peer_groups = 8};
}

class AttentionBackwardOnGpu : public OnEachAttentionPath<kGdpaBackward, kNormAttentionBackward> {
 protected:
  AttentionBackwardCall call_of(const AttentionSetting& setting,
                                const WantedGradients& wanted = {}) {
    return {setting.on(GetParam()), wanted, random_};
  }

  void check(const AttentionSetting& setting, const WantedGradients& wanted = {}) {
    AttentionBackwardCall call = call_of(setting, wanted);
    ASSERT_NO_FATAL_FAILURE(run(call));
    call.check_results();
  }
};

TEST_P(AttentionBackwardOnGpu, TakesDenseSequencesInBf16) { check({}); }
TEST_P(AttentionBackwardOnGpu, TakesDenseSequencesInFp16) { check({.dtype = DType::kFloat16}); }
TEST_P(AttentionBackwardOnGpu, TakesVarlenSequencesAndZeroesPadding) { check(jagged_setting()); }

TEST_P(AttentionBackwardOnGpu, TakesInt64OffsetsOnEverySm) {
  AttentionSetting setting = jagged_setting();
  setting.heads = 2;
  setting.peer_groups = 0;
  setting.dtype = DType::kFloat16;
  setting.index_type = IndexType::kInt64;
  check(setting);
}

TEST_P(AttentionBackwardOnGpu, GivesEmptySequencesExactZeros) {
  check({.tokens = 130, .offsets = {0, 0, 1, 1, 130, 130}});
}

TEST_P(AttentionBackwardOnGpu, GivesOnlyZerosIfNoSequenceHasAToken) {
  check({.heads = 2, .tokens = 70, .offsets = {0}});
  check({.heads = 2, .tokens = 70, .offsets = {20, 20, 20}});
  check({.heads = 2, .tokens = 0, .offsets = {0, 0, 0}});
  check({.heads = 2, .batch = 2, .tokens = 0});
  check({.heads = 2, .batch = 0});
}

TEST_P(AttentionBackwardOnGpu, SumsOneLongSequenceOverManyPeerGroups) {
  AttentionSetting setting = one_long_sequence();
  setting.dtype = DType::kFloat16;
  AttentionBackwardCall call = call_of(setting);
  Plan plan;
  ASSERT_EQ(kNormAttentionBackward.plan(call.arguments(), plan, nullptr).message, "");
  ASSERT_GE(plan.ctas, 4 * setting.heads);
  ASSERT_NO_FATAL_FAILURE(run(call));
  call.check_results();
}

TEST_P(AttentionBackwardOnGpu, LetsAPeerGroupEndOneSplitSequenceAndStartAnother) {
  check({.heads = 2, .keys = 24, .batch = 2, .tokens = 300, .peer_groups = 3});
}

TEST_P(AttentionBackwardOnGpu, ClaimsSeveralSlicesOfSeveralStretches) {
  check(long_queues_setting());
}

TEST_P(AttentionBackwardOnGpu, ClaimsSeveralSlicesOfDenseSequences) {
  check({.heads = 2, .keys = 8, .batch = 11, .tokens = 590});
}

TEST_P(AttentionBackwardOnGpu, KeepsANeighboursNanOut) {
  for (const int peer_groups : {1, 3}) {
    SCOPED_TRACE(testing::Message() << peer_groups << " peer groups");
    check({.heads = 2,
           .tokens = 210,
           .offsets = {0, 5, 133, 210},
           .peer_groups = peer_groups,
           .nan_sequence = 1});
  }
}

TEST_P(AttentionBackwardOnGpu, GivesTheSameBitsOnASecondRun) {
  AttentionBackwardCall call = call_of(one_long_sequence());
  ASSERT_NO_FATAL_FAILURE(run(call));
  call.check_results();
  const auto first = call.result_bytes();
  call.poison_results();
  ASSERT_NO_FATAL_FAILURE(run(call));
  call.check_results();
  EXPECT_TRUE(call.result_bytes() == first);
}

TEST_P(AttentionBackwardOnGpu, WrapsItsPipelinesManyTimes) {
  check({.heads = 2, .keys = 8, .batch = 20, .tokens = 1});
  check({.heads = 2, .keys = 8, .batch = 1, .tokens = 577, .peer_groups = 1});
}

TEST_P(AttentionBackwardOnGpu, TakesAnyNumberOfKeys) {
  for (const int keys : {1, 64, 65, 128}) {
    SCOPED_TRACE(testing::Message() << keys << " keys");
    // The peer groups share the second sequence.
    check({.heads = 2,
           .keys = keys,
           .tokens = 210,
           .offsets = {0, 10, 210},
           .dtype = DType::kFloat16});
  }
}

TEST_P(AttentionBackwardOnGpu, TakesManyHeads) {
  // A cluster of more than 8 CTAs does not fit every Hopper GPU.
  for (const int heads : {8, GetParam() == Path::kCluster ? 5 : 16}) {
    SCOPED_TRACE(testing::Message() << heads << " heads");
    check({.heads = heads, .keys = 16, .batch = 1, .tokens = 130});
  }
}

TEST_P(AttentionBackwardOnGpu, FollowsTheStridesOfEachTensor) {
  check({.tokens = 100, .input_order = HeadOrder::kBeforeTokens});
  check({.tokens = 230, .offsets = {2, 5, 5, 205}, .result_order = HeadOrder::kBeforeTokens});
}

TEST_P(AttentionBackwardOnGpu, GivesEachSequenceItsOwnGradientOfSharedKeys) {
  check({.heads = 2, .tokens = 40, .shares_keys = true});
}

TEST_P(AttentionBackwardOnGpu, ComputesAnyOfTheInputsGradientsWithoutTheRest) {
  for (int bits = 0; bits < 8; ++bits) {
    SCOPED_TRACE(testing::Message() << "gradients " << bits);
    check({.heads = 2, .keys = 24, .tokens = 210, .offsets = {0, 10, 10, 210}}, only(bits));
  }
}

TEST_P(AttentionBackwardOnGpu, AGraphFollowsNewOffsets) {
  AttentionBackwardCall call = call_of({.heads = 2, .tokens = 260, .offsets = {0, 5, 133, 260}});
  ASSERT_NO_FATAL_FAILURE(run(call, Launch::kInGraph, [&] {
    call.check_results();
    call.renew({10, 210, 210, 233});
  }));
  call.check_results();
}

INSTANTIATE_TEST_SUITE_P(EachPath, AttentionBackwardOnGpu, each_attention_path(),
                         name_of_attention_path);

class NormAttentionBackwardOnGpu : public OnHopper {
 protected:
  void check(const AttentionSetting& setting, const WantedGradients& wanted = {}) {
    AttentionBackwardCall call(setting, wanted, random_);
    ASSERT_NO_FATAL_FAILURE(kNormAttentionBackward.run_guarded(call.arguments()));
    call.check_results();
  }
};

TEST_F(NormAttentionBackwardOnGpu, TakesWhatTheForwardPassSaved) {
  AttentionBackwardCall call(small_setting(), {}, random_);
  ASSERT_NO_FATAL_FAILURE(call.run_forward());
  ASSERT_NO_FATAL_FAILURE(kNormAttentionBackward.run_guarded(call.arguments()));
  call.check_results();
}

TEST_F(NormAttentionBackwardOnGpu, DifferentiatesEachActivationOfTheScaledScore) {
  for (const Definition& definition : definitions_with_identity()) {
    SCOPED_TRACE(definition.name);
    AttentionSetting setting = small_setting().alone();
    setting.activation = definition.activation;
    setting.scale = -0.15F;
    check(setting);
  }
}

TEST_F(NormAttentionBackwardOnGpu, LeavesOutAnyOfItsNormsAndResiduals) {
  for (int parts = 0; parts < 16; ++parts) {
    SCOPED_TRACE(testing::Message() << "parts " << parts);
    check(small_setting().with_parts(parts));
  }
}

TEST_F(NormAttentionBackwardOnGpu, LeavesOutAnyOfItsParameters) {
  for (int bits = 0; bits < 8; ++bits) {
    SCOPED_TRACE(testing::Message() << "parameters " << bits);
    AttentionSetting setting = small_setting();
    setting.has_pre_gain = (bits & 1) != 0;
    setting.has_pre_bias = (bits & 2) != 0;
    setting.has_post_gain = (bits & 4) != 0;
    check(setting, {.pre_gain = setting.has_pre_gain,
                    .pre_bias = setting.has_pre_bias,
                    .post_gain = setting.has_post_gain});
  }
}

TEST_F(NormAttentionBackwardOnGpu, ComputesAParametersGradientAloneEvenIfItIsAbsent) {
  for (const bool is_present : {false, true}) {
    for (const int bits : {8, 16, 32}) {
      SCOPED_TRACE(testing::Message() << "present " << is_present << ", gradients " << bits);
      AttentionSetting setting = small_setting();
      setting.has_pre_gain = setting.has_pre_bias = setting.has_post_gain = is_present;
      check(setting, only(bits));
    }
  }
}

TEST_F(NormAttentionBackwardOnGpu, RoundsTheParametersGradientsToTheirDtype) {
  check(small_setting(), {.parameter_dtype = DType::kBFloat16});
  check(small_setting(), {.parameter_dtype = DType::kFloat16});
}

TEST_F(NormAttentionBackwardOnGpu, TakesRmsNormAsItsPreNormWithoutAMean) {
  AttentionSetting setting = small_setting();
  setting.pre_norm = NormKind::kRms;
  check(setting);
}

TEST_F(NormAttentionBackwardOnGpu, TakesOneHeadWithoutAnExchange) {
  check({.heads = 1});
  check({.heads = 1, .tokens = 230, .offsets = {2, 5, 5, 205}, .dtype = DType::kFloat16});
}

TEST_F(NormAttentionBackwardOnGpu, LosesNothingToALargeMean) {
  AttentionSetting setting = small_setting();
  setting.q_mean = 256;
  setting.outer_residual = false;  // Its rounding would hide every other error.
  check(setting);
}

TEST_F(NormAttentionBackwardOnGpu, RefusesAWorkspaceThatIsTooSmall) {
  const AttentionBackwardCall call(small_setting(), {}, random_);
  Plan plan;
  ASSERT_EQ(kNormAttentionBackward.plan(call.arguments(), plan, nullptr).message, "");
  const DeviceMemory memory = poisoned(plan.workspace_bytes);
  EXPECT_EQ(kNormAttentionBackward
                .run(call.arguments(), {memory.get(), plan.workspace_bytes - 1}, nullptr)
                .code,
            StatusCode::kInvalidArgument);
}

}  // namespace
}  // namespace freenorm
