// Both passes of the portable attention kernels on a GPU, through the public interface.
#include <gtest/gtest.h>

#include "../attention/attention_backward_call.h"
#include "../attention/long_keys/settings.h"

namespace freenorm {
namespace {

class PortableAttentionOnGpu : public OnGpu {
 protected:
  void check(AttentionSetting setting, int sms) {
    setting.is_portable = true;
    setting.sm_count = sms;
    AttentionCall forward(setting, random_);
    ASSERT_NO_FATAL_FAILURE(run_long_kernel(forward, kGdpa, kNormAttention));
    forward.check_results();
    AttentionBackwardCall backward(setting, {}, random_);
    ASSERT_NO_FATAL_FAILURE(run_long_kernel(backward, kGdpaBackward, kNormAttentionBackward));
    backward.check_results();
  }

  // Planned for one SM, a CTA takes all the heads of its tokens.
  void check_each(NamedSettings (*settings)(bool)) {
    for_each_setting(settings, [&](const AttentionSetting& setting) { check(setting, 1); });
  }
};

TEST_F(PortableAttentionOnGpu, TakesAnyHeadsAndSequencesAndWindows) {
  for (const auto settings : {dense_long_settings, packed_long_settings, windowed_long_settings}) {
    check_each(settings);
  }
}

TEST_F(PortableAttentionOnGpu, FollowsTheStridesOfEachTensor) { check_each(strided_long_settings); }

TEST_F(PortableAttentionOnGpu, TakesAnyOfItsNormsAndResiduals) {
  check_each(long_settings_of_norms);
}

TEST_F(PortableAttentionOnGpu, SplitsEitherSideOfTheWidestHeads) {
  for (const bool softmax : {false, true}) {
    for (const auto& [queries, keys] : {std::pair{5, 1100}, {1100, 5}}) {
      AttentionSetting setting = tiny_long_setting(softmax);
      setting.head_size = 200;
      setting.batch = 1;
      setting.tokens = queries;
      setting.keys = keys;
      check(setting, 100);
    }
  }
}

}  // namespace
}  // namespace freenorm
