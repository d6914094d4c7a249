// flash_norm_attention on a GPU, with a norm over more heads than a peer group may have.
#include <gtest/gtest.h>

#include <string_view>

#include "../attention/attention_backward_call.h"
#include "../attention/attention_paths.h"
#include "../attention/long_keys/settings.h"

namespace freenorm {
namespace {

// Sequences of 3, 0 and 66 tokens.
AttentionSetting padded(AttentionSetting setting) {
  setting.tokens = 80;
  setting.offsets = {2, 5, 5, 71};
  return setting;
}

class NormsApartOnGpu : public OnHopper {
 protected:
  // The forward pass, and then the backward pass from what that saved.
  void check(const AttentionSetting& setting) {
    AttentionBackwardCall call(setting, {}, random_);
    const FlashNormAttentionArguments forward = call.forward().arguments();
    Plan plan;
    ASSERT_EQ(plan_flash_norm_attention(forward, plan).message, "");
    ASSERT_EQ(std::string_view(plan.reason).starts_with("the heads need more"),
              setting.has_norms_apart());
    call.forward().renew_results();
    ASSERT_NO_FATAL_FAILURE(call.run_forward());
    call.forward().check_results();
    if (setting.saves_for_backward) {
      ASSERT_EQ(plan_flash_norm_attention_backward(call.arguments(), plan).message, "");
      ASSERT_EQ(plan.has_long_keys, setting.has_long_keys || setting.has_norms_apart());
      ASSERT_NO_FATAL_FAILURE(kNormAttentionBackward.run_guarded(call.arguments()));
      call.check_results();
    }
  }
};

TEST_F(NormsApartOnGpu, TakesFortyHeadsOnTheWholeGpu) {
  const AttentionSetting setting{
      .path = Path::kFused, .heads = 40, .keys = 9, .batch = 2, .tokens = 35, .peer_groups = 0};
  check(setting);
  AttentionSetting grouped = padded(setting);
  grouped.dtype = DType::kFloat16;
  grouped.head_size = 64;
  grouped.group = 8;
  grouped.softmax = true;
  check(grouped);
}

TEST_F(NormsApartOnGpu, TakesDenseAndVarlenSequencesOnFewerSmsThanHeads) {
  check(AttentionSetting{}.apart());
  check(jagged_setting().apart());
}

TEST_F(NormsApartOnGpu, LeavesOutAnyOfItsNormsAndResiduals) {
  for (int parts = 0; parts < 16; ++parts) {
    SCOPED_TRACE(testing::Message() << "parts " << parts);
    check(padded(small_setting()).apart().with_parts(parts));
    check(padded(tiny_long_setting(true)).apart().with_parts(parts));
  }
}

TEST_F(NormsApartOnGpu, FollowsTheStridesOfEachTensor) {
  for (int bits = 0; bits < 16; ++bits) {
    SCOPED_TRACE(testing::Message() << "variant " << bits);
    AttentionSetting setting = (bits & 1) != 0 ? tiny_long_setting(true) : small_setting();
    setting.input_order = (bits & 2) != 0 ? HeadOrder::kBeforeTokens : HeadOrder::kWithinToken;
    setting.result_order = (bits & 4) != 0 ? HeadOrder::kBeforeTokens : HeadOrder::kWithinToken;
    // Without a pre-norm, the inner residual is q itself.
    setting.pre_norm = (bits & 8) != 0 ? std::nullopt : setting.pre_norm;
    check(setting.apart());
    check(padded(setting).apart());
  }
  AttentionSetting shared = tiny_long_setting(false);
  shared.shares_queries = shared.shares_keys = true;
  check(shared.apart());
}

TEST_F(NormsApartOnGpu, TakesPackedKeysAndAMask) {
  for (const bool softmax : {false, true}) {
    AttentionSetting setting = packed_long_setting(softmax);
    setting.window = kCausal;
    check(setting.apart());
  }
}

// Each eps is near the variance that it is added to.
TEST_F(NormsApartOnGpu, FollowsTheOptionsOfEachNorm) {
  AttentionSetting setting = small_setting().apart();
  setting.pre_eps = 0.5F;
  setting.centers_pre_gain = true;
  check(setting);
  setting = small_setting().apart();
  setting.pre_norm = NormKind::kRms;
  setting.post_eps = 2;
  setting.centers_post_gain = true;
  check(setting);
  setting = small_setting().apart();
  setting.has_pre_gain = setting.has_pre_bias = setting.has_post_gain = false;
  check(setting);
}

TEST_F(NormsApartOnGpu, RunsWithNothingSaved) {
  for (AttentionSetting setting : {small_setting(), padded(tiny_long_setting(true))}) {
    setting.saves_for_backward = false;
    check(setting.apart());
  }
}

TEST_F(NormsApartOnGpu, AGraphFollowsNewOffsets) {
  AttentionCall call(padded(small_setting()).apart(), random_);
  ASSERT_NO_FATAL_FAILURE(kNormAttention.run_guarded(call.arguments(), Launch::kInGraph, [&] {
    call.check_results();
    call.renew({10, 75, 75, 78});
  }));
  call.check_results();
}

}  // namespace
}  // namespace freenorm
