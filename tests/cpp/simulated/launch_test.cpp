// What the host asks of CUDA stays within its rules, on every GPU and up to every size limit.
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "attention/portable/shape.h"
#include "random_calls.h"

namespace freenorm::detail {
namespace {

struct Trial : Outcome {
  int launches;
};

class OnSimulatedGpu : public testing::TestWithParam<int> {
 protected:
  static bool is_hopper() { return kSimulatedGpus.at(GetParam()).facts.is_hopper(); }

  // Calls `check(run)` for each operation and seed.
  template <class Operations, class ExtentsOf, class Check>
  static void for_each_run(const Operations& operations, unsigned seeds, ExtentsOf extents_of,
                           Check check) {
    for (const SimulatedOperation& operation : operations) {
      for (unsigned seed = 0; seed < seeds && !HasFailure(); ++seed) {
        const Extents extents = extents_of(seed);
        SCOPED_TRACE(testing::Message() << operation.name << ", seed " << seed << ", " << extents.m
                                        << " x " << extents.k << " x " << extents.n);
        check(run(operation, seed, extents));
      }
    }
  }

  static Trial run(const SimulatedOperation& operation, unsigned seed, Extents extents) {
    Simulation gpu(GetParam());
    RandomCaller caller(gpu, seed);
    const Outcome outcome = (caller.*operation.call)(extents);
    return {outcome, gpu.launches};
  }

  static void expect_launched(const Trial& run) {
    EXPECT_EQ(run.status.message, "");
    EXPECT_GT(run.launches, 0);
  }

  static void expect_refused(const Trial& run, StatusCode code, const char* cause) {
    EXPECT_EQ(run.status.code, code);
    EXPECT_NE(run.status.message.find(cause), std::string::npos) << run.status.message;
    EXPECT_EQ(run.launches, 0);
  }
};

INSTANTIATE_TEST_SUITE_P(, OnSimulatedGpu, testing::Range<int>(0, kSimulatedGpus.size()),
                         [](const auto& each) { return kSimulatedGpus.at(each.param).name; });

// Mostly multiples of 8, and no matrix of over 2^36 elements.
Extents random_extents(unsigned seed) {
  std::mt19937 random(seed);
  const std::int64_t multiple = seed % 4 == 0 ? 1 : 8;
  const auto width = [&] { return round_up(log_uniform(18, random), multiple); };
  const std::int64_t k = width();
  const std::int64_t n = width();
  return {std::min(log_uniform(30, random), (std::int64_t{1} << 36) / std::max(k, n)), k, n};
}

TEST_P(OnSimulatedGpu, RandomCallsLaunch) {
  std::set<Path> paths;
  for_each_run(kMatrixOperations, 400, random_extents, [&](const Trial& run) {
    expect_launched(run);
    paths.insert(run.plan.path);
  });
  EXPECT_TRUE(paths.contains(Path::kUnfused));
  for (const Path fused : {Path::kOneTile, Path::kLazy, Path::kDecode}) {
    EXPECT_EQ(paths.contains(fused), is_hopper());
  }
}

TEST_P(OnSimulatedGpu, EmptyCallsSucceed) {
  const auto with_zeros = [](unsigned seed) {
    const auto extent = [&](int bit) -> std::int64_t { return (seed >> bit & 1) == 0 ? 0 : 264; };
    return Extents{extent(0), extent(1), extent(2)};
  };
  for_each_run(kMatrixOperations, 160, with_zeros,
               [](const Trial& run) { EXPECT_EQ(run.status.message, ""); });
}

TEST_P(OnSimulatedGpu, EachExtentMayReachTheLimit) {
  const auto at_the_limit = [](unsigned seed) {
    const auto extent = [&](unsigned place) -> std::int64_t {
      return seed % 3 == place ? kMaxExtent : seed % 2 == 0 ? 8 : 1;
    };
    return Extents{extent(0), extent(1), extent(2)};
  };
  for_each_run(kMatrixOperations, 60, at_the_limit, [](const Trial& run) {
    // Only cuBLASLt has a lower one.
    run.status.ok() ? expect_launched(run)
                    : expect_refused(run, StatusCode::kUnsupported, "has rows that start");
  });
}

TEST_P(OnSimulatedGpu, AnExtentPastTheLimitIsRefused) {
  const auto past_the_limit = [](unsigned seed) {
    return seed % 2 == 0 ? Extents{kMaxExtent + 1, 8, 8} : Extents{8, 8, kMaxExtent + 1};
  };
  for_each_run(kMatrixOperations, 8, past_the_limit, [](const Trial& run) {
    expect_refused(run, StatusCode::kInvalidArgument, "expected extents from 0 to 2146435072");
  });
}

TEST_P(OnSimulatedGpu, AttentionLaunchesOnEveryGpu) {
  const auto extents_of = [](unsigned seed) {
    std::mt19937 random(seed);
    return Extents{log_uniform(26, random), log_uniform(26, random), log_uniform(26, random)};
  };
  std::set<bool> kernels;
  for_each_run(kAttentionOperations, 400, extents_of, [&](const Trial& run) {
    expect_launched(run);
    const bool decodes = run.plan.tile_rows == kMostDecodeQueries;
    EXPECT_EQ(run.plan.path == Path::kPortable, !is_hopper() || decodes);
    kernels.insert(run.plan.has_long_keys);
  });
  EXPECT_EQ(kernels.size(), is_hopper() ? 2 : 1);
}

TEST_P(OnSimulatedGpu, WorkspaceAndLaunchesGrowAtMostLinearlyWithTheRows) {
  constexpr std::int64_t kUsualRows = 262144;
  static constexpr std::size_t kRowBatchAndScratchBytes = std::size_t{288} << 20;
  const auto expect_linear = [](const SimulatedOperation& operation) {
    for (unsigned seed = 0; seed < 50; ++seed) {
      SCOPED_TRACE(testing::Message() << operation.name << ", seed " << seed);
      const std::int64_t width = 64 << seed % 7;
      const Trial usual = run(operation, seed, {kUsualRows, width, width});
      const Trial tenfold = run(operation, seed, {10 * kUsualRows, width, width});
      EXPECT_EQ(tenfold.status.code, usual.status.code);
      // A near tie may go to cuBLASLt, which takes more launches for each row batch.
      const bool turns_to_cublas = usual.plan.ctas > 0 && tenfold.plan.ctas == 0;
      const bool same_path = tenfold.plan.path == usual.plan.path && !turns_to_cublas;
      // The queues need their memory only once there are units to claim.
      const std::size_t queues = most_queue_bytes(kSimulatedGpus.at(GetParam()).facts);
      EXPECT_LE(tenfold.plan.workspace_bytes,
                same_path ? 10 * usual.plan.workspace_bytes + queues : kRowBatchAndScratchBytes);
      EXPECT_LE(tenfold.launches, (turns_to_cublas ? 20 : 10) * usual.launches);
    }
  };
  std::ranges::for_each(kMatrixOperations, expect_linear);
  std::ranges::for_each(kAttentionOperations, expect_linear);
}

// The reduction overwrites what an earlier attention may be reading, so it must not start early.
TEST_P(OnSimulatedGpu, ReducesAValidMaskInStreamOrder) {
  Simulation gpu(GetParam());
  const MaskShape shape{1, 1, 300, 200};
  const auto* elements = static_cast<const bool*>(gpu.allocate(shape.queries * shape.keys));
  void* reduced = gpu.allocate(static_cast<std::int64_t>(reduced_mask_bytes(shape)));
  EXPECT_EQ(reduced_mask_bytes({.keys = -1}), 0);
  EXPECT_EQ(reduce_mask({elements, {.keys = -1}}, reduced, nullptr).code,
            StatusCode::kInvalidArgument);
  EXPECT_EQ(reduce_mask({nullptr, {.keys = 0}}, nullptr, nullptr).message, "");
  EXPECT_EQ(gpu.launches, 0);
  EXPECT_EQ(reduce_mask({elements, shape}, reduced, nullptr).message, "");
  EXPECT_EQ(gpu.launches, 2);
  EXPECT_TRUE(std::ranges::none_of(gpu.kernels, &SimulatedLaunch::is_programmatic));
}

TEST(Simulation, FailsATestWhoseOperandLeavesItsMemory) {
  Simulation gpu(0);
  const auto matrix = [&](std::int64_t bytes) {
    return Matrix{gpu.allocate(bytes), kBuiltDTypes.front(), 128, 128};
  };
  const LinearNormArguments arguments{.x = matrix(32768),
                                      .weight = matrix(32768),
                                      .output = matrix(32767),
                                      .request = {.path = Path::kOneTile}};
  EXPECT_NONFATAL_FAILURE(EXPECT_TRUE(linear_norm(arguments, {}, nullptr).ok()), "a tensor map");
}

}  // namespace
}  // namespace freenorm::detail
