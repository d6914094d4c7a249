// Runs the tests of either pass of attention on each path by which a token's heads can exchange.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "../support/gpu_checks.h"

namespace freenorm {

class OnHopper : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
  }
};

// A pass has two entry points: one for the attention alone, and one for attention with its norms.
template <const auto& kAlone, const auto& kWhole>
class OnEachAttentionPath : public OnHopper, public testing::WithParamInterface<Path> {
 protected:
  template <class Call>
  static void run(
      const Call& call, Launch launch = Launch::kDirectly,
      const std::function<void()>& between_replays = [] {}) {
    if (GetParam() == Path::kOneTile) {
      kAlone.run_guarded(call.gdpa_arguments(), launch, between_replays);
    } else {
      kWhole.run_guarded(call.arguments(), launch, between_replays);
    }
  }
};

inline auto each_attention_path() {
  return testing::Values(Path::kOneTile, Path::kCluster, Path::kGlobal);
}

inline const char* name_of_attention_path(const testing::TestParamInfo<Path>& test) {
  return test.param == Path::kOneTile   ? "Gdpa"
         : test.param == Path::kCluster ? "BlockInClusters"
                                        : "BlockAcrossTheGrid";
}

}  // namespace freenorm
