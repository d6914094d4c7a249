// The long-KV backward pass on a GPU, through the public interface.
#include <gtest/gtest.h>

#include "../attention/attention_backward_call.h"
#include "../attention/attention_paths.h"
#include "../attention/long_keys/settings.h"

namespace freenorm {
namespace {

class LongAttentionBackwardOnGpu : public OnHopper {
 protected:
  static void run(const AttentionBackwardCall& call) {
    run_long_kernel(call, kGdpaBackward, kNormAttentionBackward);
  }

  static void run_and_check(AttentionBackwardCall& call) {
    ASSERT_NO_FATAL_FAILURE(run(call));
    call.check_results();
  }

  void check(const AttentionSetting& setting, const WantedGradients& wanted = {}) {
    AttentionBackwardCall call(setting, wanted, random_);
    run_and_check(call);
  }

  void check_each(NamedSettings (*settings)(bool)) {
    for_each_setting(settings, [&](const AttentionSetting& setting) { check(setting); });
  }
};

TEST_F(LongAttentionBackwardOnGpu, TakesAnyHeadsAndSequencesAndWindows) {
  for (const auto settings : {dense_long_settings, packed_long_settings, windowed_long_settings}) {
    check_each(settings);
  }
}

TEST_F(LongAttentionBackwardOnGpu, FollowsTheStridesOfEachTensor) {
  check_each(strided_long_settings);
}

TEST_F(LongAttentionBackwardOnGpu, DifferentiatesAnyOfItsNormsAndResiduals) {
  check_each(long_settings_of_norms);
}

TEST_F(LongAttentionBackwardOnGpu, TakesWhatTheForwardPassSaved) {
  for (const Path path : {Path::kOneTile, Path::kCluster}) {
    AttentionSetting setting = packed_long_setting(true).on(path);
    setting.window = kCausal;
    AttentionBackwardCall call(setting, {}, random_);
    ASSERT_NO_FATAL_FAILURE(call.run_forward());
    run_and_check(call);
  }
}

TEST_F(LongAttentionBackwardOnGpu, ComputesAnyGradientWithoutTheRest) {
  AttentionSetting setting = tiny_long_setting(true);
  setting.tokens = 80;  // More than one tile of queries.
  setting.offsets = {2, 5, 75};
  for (const int bits : {0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 32}) {
    SCOPED_TRACE(testing::Message() << "gradients " << bits);
    check(setting, only(bits));
    check(setting.alone(), only(bits));
  }
}

// Five KV blocks add to each tile of grad_q, on an SM each.
TEST_F(LongAttentionBackwardOnGpu, SumsInAnyOrderOrToTheSameBits) {
  AttentionSetting setting = long_setting(false);
  setting.tokens = 70;
  setting.keys = 520;
  setting.peer_groups = 0;
  setting.deterministic = false;
  check(setting);
  check(setting.alone());

  // The bias's gradient is in fp32, so it shows a change that grad_q's rounding would hide.
  setting.deterministic = true;
  AttentionBackwardCall call(setting, {}, random_);
  ASSERT_NO_FATAL_FAILURE(run_and_check(call));
  const auto first = call.result_bytes();
  for (int again = 0; again < 10; ++again) {
    call.poison_results();
    ASSERT_NO_FATAL_FAILURE(run(call));
    ASSERT_TRUE(call.result_bytes() == first);
  }
}

}  // namespace
}  // namespace freenorm
