// What the cost model must say, whatever values a fit gives its parameters.
#include "host/cost/model.h"

#include <gtest/gtest.h>

#include "../host/imagined_devices.h"
#include "host/cost/gemm.h"
#include "replay.h"

namespace freenorm::detail {
namespace {

using enum TimedCall::Normalization;

constexpr TimedCall kPlain{.m = 32768, .k = 768, .n = 3072};
constexpr PlanRequest kOurGemm{Path::kUnfused, 128, 256, 1, 0, 4};
constexpr PlanRequest kCublas{Path::kUnfused};

double estimate(const TimedCall& call, const PlanRequest& request,
                const DeviceFacts& device = kH200) {
  return way_of(call, device, request).estimate({device});
}

template <class Value>
TimedCall with(TimedCall call, Value TimedCall::* field, Value value) {
  call.*field = value;
  return call;
}

TEST(CostModel, TakesTheRateOfDramFromTheDevice) {
  const Hardware& h200 = kH200.hardware;
  EXPECT_NEAR(h200.dram_bytes_per_cycle() * h200.clock_khz * 1e3, 4.8e12, 0.05e12);
  DeviceFacts slower = kH200;
  slower.hardware.memory_clock_khz /= 4;
  const TimedCall narrow{.m = 1 << 20, .k = 128, .n = 256};
  EXPECT_GT(estimate(narrow, kCublas, slower), 2 * estimate(narrow, kCublas));
  EXPECT_GT(estimate(narrow, {Path::kUnfused, 128}, slower),
            2 * estimate(narrow, {Path::kUnfused, 128}));
}

TEST(CostModel, NoPartOfAnEpilogueIsFree) {
  const TimedCall relu = with(kPlain, &TimedCall::activation, Activation::kRelu);
  const TimedCall gelu = with(kPlain, &TimedCall::activation, Activation::kGelu);
  const double plain = estimate(kPlain, kOurGemm);
  EXPECT_GT(estimate(relu, kOurGemm), plain);
  EXPECT_GT(estimate(gelu, kOurGemm), estimate(relu, kOurGemm));
  EXPECT_GT(estimate(with(gelu, &TimedCall::saves, true), kOurGemm), estimate(gelu, kOurGemm));
  EXPECT_GT(estimate(with(kPlain, &TimedCall::residual_bytes, 2), kOurGemm), plain);
}

TEST(CostModel, OnlyALazyCallPaysForFoldingAGain) {
  const TimedCall rms = with(kPlain, &TimedCall::norm, kRms);
  const TimedCall with_gain = with(rms, &TimedCall::has_gain, true);
  const PlanRequest lazy{Path::kLazy, 128, 256, 1, 0, 4};
  EXPECT_GT(estimate(with_gain, lazy), estimate(rms, lazy));
  EXPECT_EQ(estimate(with_gain, kCublas), estimate(rms, kCublas));
}

TEST(CostModel, ANarrowBandMeasuresLessOftenAndReadsXMoreOften) {
  const TimedCall call{.m = 262144, .k = 2048, .n = 1024, .norm = kLayer};
  const auto band_of_one_over_four = [&](int l2_bytes, int memory_clock_khz) {
    DeviceFacts device = kH200;
    device.hardware.l2_bytes = l2_bytes;
    device.hardware.memory_clock_khz = memory_clock_khz;
    return estimate(call, {Path::kLazy, 128, 256, 1, 0, 1}, device) /
           estimate(call, {Path::kLazy, 128, 256, 1, 0, 4}, device);
  };
  EXPECT_LT(band_of_one_over_four(2000 << 20, 1'000'000), 1);
  EXPECT_GT(band_of_one_over_four(10 << 20, 1'000'000), 1);
}

TEST(CostModel, OneTileMoreThanAWaveCostsASecondWave) {
  const auto of_tiles = [](std::int64_t tiles) {
    return estimate({.m = tiles * 64, .k = 1024, .n = 64}, {Path::kUnfused, 64, 64, 1});
  };
  EXPECT_GT(of_tiles(133) - of_tiles(132), 10 * (of_tiles(132) - of_tiles(131)));
}

TEST(CostModel, PingPongHidesAnEpilogueThatIsShorterThanTheMmas) {
  constexpr int kTiles = 1000;
  const auto with_steps = [](double steps) {
    const ProductShape shape{std::int64_t{192} * kTiles, 65536, 128};
    const GemmConfig config{kPingPongTileShapes.front(), {kTiles, 1, 1, 1, 1, ClusterAxis::kRows}};
    return gemm_time(shape, {.steps = steps}, config, {kH200});
  };
  const int panels =
      kTiles * kPingPongTileShapes.front().own_row_blocks() * kPingPongTileShapes.front().panels();
  const double one_after_another = panels * 500 * kFittedParameters.ping_pong_activation;
  EXPECT_LT(with_steps(500) - with_steps(0), one_after_another / 10);
  EXPECT_NEAR(with_steps(2e8) / with_steps(1e8), 2, 0.01);
}

}  // namespace
}  // namespace freenorm::detail
