// The long-KV forward kernel on a GPU, through the public interface.
#include <gtest/gtest.h>

#include "../attention/attention_call.h"
#include "../attention/attention_paths.h"
#include "../attention/long_keys/settings.h"

namespace freenorm {
namespace {

class LongAttentionOnGpu : public OnHopper {
 protected:
  void check(const AttentionSetting& setting) {
    AttentionCall call(setting, random_);
    ASSERT_NO_FATAL_FAILURE(run_long_kernel(call, kGdpa, kNormAttention));
    call.check_results();
  }

  void check_each(NamedSettings (*settings)(bool)) {
    for_each_setting(settings, [&](const AttentionSetting& setting) { check(setting); });
  }
};

TEST_F(LongAttentionOnGpu, TakesAnyHeadsAndSequencesAndWindows) {
  for (const auto settings : {dense_long_settings, packed_long_settings, windowed_long_settings}) {
    check_each(settings);
  }
}

TEST_F(LongAttentionOnGpu, FollowsTheStridesOfEachTensor) { check_each(strided_long_settings); }

TEST_F(LongAttentionOnGpu, AppliesAnyOfItsNormsAndResiduals) { check_each(long_settings_of_norms); }

// A replay finds the queue and the mailboxes as the one before left them.
TEST_F(LongAttentionOnGpu, ReplaysInAGraphWithNothingSaved) {
  AttentionSetting setting = packed_long_setting(true).on(Path::kGlobal);
  setting.saves_for_backward = false;
  AttentionCall call(setting, random_);
  ASSERT_NO_FATAL_FAILURE(kNormAttention.run_guarded(call.arguments(), Launch::kInGraph, [&] {
    call.check_results();
    call.renew({0, 130, 135, 200, 200, 255});
  }));
  call.check_results();
}

}  // namespace
}  // namespace freenorm
