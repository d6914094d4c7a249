// A call keeps to the SMs that its stream's context has, less those that it is to spare.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string_view>

#include "random_calls.h"

namespace freenorm::detail {
namespace {

// Gives the simulation its site, and returns the facts that calls there should see.
using Share = std::function<DeviceFacts(Simulation&)>;

Share green(const DeviceFacts& facts) {
  return [=](Simulation& gpu) {
    gpu.site.stream = Simulation::green_stream(facts);
    return facts;
  };
}

Share sparing(int sms) {
  return [=](Simulation& gpu) {
    gpu.site.spare_sms = sms;
    return as_share(kH200.with_sm_count(kH200.sm_count - sms));
  };
}

// With work for every SM, in rows that one CTA of a row loop can hold.
Extents large_extents(unsigned seed) { return {65536, 64 << seed % 6, 64 << seed % 7}; }

void expect_within(const Share& share, const SimulatedOperation& operation, unsigned seed) {
  SCOPED_TRACE(testing::Message() << operation.name << ", seed " << seed);
  Simulation gpu(kH200Index);
  const DeviceFacts facts = share(gpu);
  const Outcome outcome = (RandomCaller(gpu, seed).*operation.call)(large_extents(seed));
  ASSERT_EQ(outcome.status.message, "");
  EXPECT_LE(outcome.plan.ctas, facts.sm_count);
  bool follows_the_plan = outcome.plan.ctas == 0;
  for (const SimulatedLaunch& launch : gpu.kernels) {
    if (launch.holds_whole_sms) {
      EXPECT_LE(launch.ctas / launch.cluster_size, facts.resident_clusters[launch.cluster_size]);
    }
    follows_the_plan |=
        launch.ctas == outcome.plan.ctas && launch.holds_whole_sms && launch.is_programmatic;
  }
  EXPECT_TRUE(follows_the_plan) << outcome.plan.kernel();
  for (const int target : gpu.cublas_sm_targets) {
    EXPECT_EQ(target, facts.sm_count);
  }
}

void expect_every_operation_within(const Share& share) {
  for (unsigned seed = 0; seed < 42 && !testing::Test::HasFailure(); ++seed) {
    const auto check = [&](const auto& operation) { expect_within(share, operation, seed); };
    std::ranges::for_each(kMatrixOperations, check);
    std::ranges::for_each(kAttentionOperations, check);
  }
}

TEST(SharedGpu, EveryOperationKeepsWithinAGreenContext) {
  for (const DeviceFacts& facts : {kGreen64, kGreen16, kGreen16InPairs}) {
    expect_every_operation_within(green(facts));
  }
}

TEST(SharedGpu, EveryOperationLeavesTheSpareSms) {
  for (const int sms : {1, 32, 116}) {
    expect_every_operation_within(sparing(sms));
  }
}

TEST(SharedGpu, ARowLoopHasACtaForEachSmOfItsShare) {
  for (const Share& share : {green(kGreen16), green(kGreen64), sparing(32)}) {
    for (const auto call : {&RandomCaller::normalize_backward, &RandomCaller::fold_backward}) {
      Simulation gpu(kH200Index);
      const DeviceFacts facts = share(gpu);
      ASSERT_EQ((RandomCaller(gpu, 0).*call)({65536, 1024, 1024}).status.message, "");
      EXPECT_EQ(gpu.kernels.at(0).ctas, facts.sm_count);
    }
  }
}

TEST(SharedGpu, TheFactsAreThoseOfTheStreamsContext) {
  Simulation gpu(kH200Index);
  for (const DeviceFacts& expected : {kGreen64, kGreen16, kGreen16InPairs}) {
    const DeviceFacts facts = Site{Simulation::green_stream(expected)}.device();
    EXPECT_EQ(facts.sm_count, expected.sm_count);
    EXPECT_EQ(facts.most_peers, expected.sm_count / 4);
    EXPECT_EQ(facts.resident_clusters, expected.resident_clusters);
    EXPECT_TRUE(facts.is_share);
  }
  const DeviceFacts whole = Site{}.device();
  EXPECT_EQ(whole.sm_count, 132);
  EXPECT_EQ(whole.most_peers, 33);
  EXPECT_EQ(whole.resident_clusters, kH200.resident_clusters);
  EXPECT_FALSE(whole.is_share);
}

TEST(SharedGpu, SpareSmsComeOffTheContextsAndLeaveAtLeastOne) {
  Simulation gpu(kH200Index);
  const DeviceFacts facts = Site{nullptr, 32}.device();
  EXPECT_EQ(facts.sm_count, 100);
  EXPECT_EQ(facts.most_peers, 25);
  EXPECT_EQ(facts.resident_clusters[2], 50);
  EXPECT_EQ(facts.resident_clusters[8], 12);
  EXPECT_TRUE(facts.is_share);
  EXPECT_EQ((Site{Simulation::green_stream(kGreen64), 16}.device().sm_count), 48);
  EXPECT_EQ((Site{nullptr, 132}.device().sm_count), 1);
  EXPECT_EQ((Site{nullptr, 1000}.device().sm_count), 1);
  EXPECT_EQ((Site{nullptr, -1}.device()), Site{}.device());
}

TEST(SharedGpu, EveryOperationRunsWithEverySmSpared) {
  const auto check = [](const SimulatedOperation& operation) {
    for (unsigned seed = 0; seed < 42; ++seed) {
      Simulation gpu(kH200Index);
      gpu.site.spare_sms = 1000;
      EXPECT_EQ((RandomCaller(gpu, seed).*operation.call)(large_extents(seed)).status.message, "")
          << operation.name << ", seed " << seed;
    }
  };
  std::ranges::for_each(kMatrixOperations, check);
  std::ranges::for_each(kAttentionOperations, check);
}

TEST(SharedGpu, EachContextIsAskedOnce) {
  Simulation gpu(kH200Index);
  const auto queries_for = [&](Site site) {
    gpu.occupancy_queries = 0;
    gpu.site = site;
    EXPECT_TRUE(RandomCaller(gpu, 0).linear_norm({4096, 512, 512}).status.ok());
    return gpu.occupancy_queries;
  };
  gpu.reset_device();
  Stream first = Simulation::green_stream(kGreen16);
  Stream second = Simulation::green_stream(kGreen16);
  for (const int expected : {kMaxClusterSize, 0}) {
    for (Stream stream : {Stream{}, first, second}) {
      EXPECT_EQ(queries_for({stream}), expected);
      EXPECT_EQ(queries_for({stream, 4}), 0);
    }
  }
  EXPECT_EQ(queries_for({Simulation::sibling_of(first)}), 0);
}

TEST(SharedGpu, CublasIsToldOfAShareAndAskedAgainForEach) {
  Simulation gpu(kH200Index);
  Stream stream = Simulation::green_stream(kGreen64);
  for (const int heuristics : {1, 0}) {
    for (const auto& [site, target] :
         {std::pair{Site{}, 0}, {Site{stream}, 64}, {Site{nullptr, 32}, 100}}) {
      gpu.site = site;
      gpu.heuristics_asked = 0;
      ASSERT_TRUE(RandomCaller(gpu, 0).product({328, 1160, 72}).status.ok());
      EXPECT_EQ(gpu.cublas_sm_targets.back(), target);
      EXPECT_EQ(gpu.heuristics_asked, heuristics);
    }
  }
}

// The simulation refuses a tensor map or a memset that leaves the workspace.
TEST(SharedGpu, TheNormsRunApartFromHeadsThatCannotBePeers) {
  int apart = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Extents extents{3000, 10, seed % 2 == 0 ? 500 : 5000};
    Simulation gpu(kH200Index);
    const Outcome on_all = RandomCaller(gpu, seed).attention(extents);
    ASSERT_EQ(gpu.launches, 1);
    gpu.site.stream = Simulation::green_stream(kGreen16InPairs);
    gpu.kernels.clear();
    const Outcome outcome = RandomCaller(gpu, seed).attention(extents);
    ASSERT_EQ(outcome.status.message, "");
    if (std::string_view(outcome.plan.reason).starts_with("the heads need more")) {
      ++apart;
      EXPECT_NE(on_all.plan.path, Path::kOneTile);
      EXPECT_EQ(outcome.plan.path, Path::kOneTile);
      // A pre-norm or none, the attention, a post-norm or a sum, and the outer residual.
      EXPECT_TRUE(gpu.kernels.size() == 3 || gpu.kernels.size() == 4) << gpu.kernels.size();
      EXPECT_EQ(gpu.kernels.at(gpu.kernels.size() - 3).ctas, outcome.plan.ctas);
      const Outcome backward = RandomCaller(gpu, seed).attention_backward(extents);
      EXPECT_EQ(backward.status.message, "");
      EXPECT_TRUE(backward.plan.has_long_keys);
    } else {
      EXPECT_EQ(gpu.kernels.size(), 1);
    }
  }
  EXPECT_GT(apart, 40);
}

}  // namespace
}  // namespace freenorm::detail
