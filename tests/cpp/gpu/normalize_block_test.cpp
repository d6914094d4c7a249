// normalize and normalize_backward with a block's options, and dropout_factors, on a GPU.
#include <gtest/gtest.h>

#include "../support/random_block.h"

namespace freenorm {
namespace {

class NormalizeBlockOnGpu : public OnGpu {
 protected:
  static void check(const BlockCase& chosen, Launch launch = Launch::kDirectly) {
    RandomBlock block(chosen);
    ASSERT_NO_FATAL_FAILURE(block.check_forward());
    block.check_backward(launch);
  }

  // Checks random options, with each number of rows in a sample that keeps the call small.
  void check_width(int columns, int trials) {
    constexpr int kMostElements = 60'000;
    std::vector<int> sample_rows{1, 3, 197, 1000};
    std::erase_if(sample_rows,
                  [&](int rows) { return rows > 3 && rows * columns > kMostElements; });
    for (int trial = 0; trial < trials && !HasFailure(); ++trial) {
      const int rows = sample_rows[trial % sample_rows.size()];
      const int most_samples = std::clamp(kMostElements / (rows * columns), 2, 40);
      check({.samples = std::uniform_int_distribution(2, most_samples)(random_),
             .sample_rows = rows,
             .columns = columns,
             .seed = static_cast<unsigned>(random_()),
             .misaligns = trial % 3 == 2,
             .skips_norm = trial % 5 == 4});
    }
  }
};

TEST_F(NormalizeBlockOnGpu, RowsShareAWarp) {
  for (const int columns : {1, 7, 72, 257}) {
    check_width(columns, 15);
  }
}

TEST_F(NormalizeBlockOnGpu, WarpsShareARow) {
  for (const int columns : {768, 1152, 4104}) {
    check_width(columns, 10);
  }
}

TEST_F(NormalizeBlockOnGpu, CtasShareARow) {
  check_width(8200, 5);
  check({.samples = 2, .sample_rows = 1, .columns = 40000, .density = 1});
  check({.samples = 2, .sample_rows = 1, .columns = 40000, .seed = 1, .misaligns = true});
}

// These have enough rows for each row group of a large GPU to take several in turn.
TEST_F(NormalizeBlockOnGpu, AStripHasSeveralSamples) {
  check({.samples = 17001, .sample_rows = 3, .columns = 8, .density = 1});
  check({.samples = 26001, .sample_rows = 1, .columns = 7, .density = 1});
  check({.samples = 13001, .sample_rows = 2, .columns = 8, .density = 1, .skips_norm = true});
}

TEST_F(NormalizeBlockOnGpu, ASampleHasSeveralStrips) {
  check({.samples = 39, .sample_rows = 1000, .columns = 8, .seed = 2, .density = 0.8});
  check({.samples = 6, .sample_rows = 197, .columns = 768, .density = 1});
  check({.samples = 3, .sample_rows = 197, .columns = 1152, .seed = 3, .density = 0.7});
}

TEST_F(NormalizeBlockOnGpu, OneSampleServesTheWholeCall) {
  check({.samples = 1, .sample_rows = 197, .columns = 72, .density = 1});
}

// A sum of no terms has no slack.
TEST_F(NormalizeBlockOnGpu, NoRowsSumToExactZeros) {
  check({.samples = 3, .sample_rows = 0, .columns = 72, .density = 1});
  check({.samples = 1, .sample_rows = 0, .columns = 1, .density = 1});
}

TEST_F(NormalizeBlockOnGpu, AGraphReplaysEveryPass) {
  check({.samples = 2, .sample_rows = 2, .columns = 8200, .density = 1}, Launch::kInGraph);
}

TEST_F(NormalizeBlockOnGpu, DropoutsFactorsAreThoseThatTheHeaderDescribes) {
  constexpr std::uint64_t kSeed = 0x0123456789ABCDEF;
  const DeviceMemory seed = poisoned(sizeof kSeed);
  ASSERT_EQ(cudaMemcpy(seed.get(), &kSeed, sizeof kSeed, cudaMemcpyDefault), cudaSuccess);
  for (const Extents extents : {Extents{37, 1}, {37, 257}, {37, 768}, {5, 768, 1}, {0, 8}}) {
    for (const float rate : {0.0F, 0.1F, 1.0F}) {
      SCOPED_TRACE(testing::Message() << extents.rows << " x " << extents.columns << ", " << rate);
      GuardedMatrix factors = extents.matrix(extents.rows == 5 ? DType::kFloat32 : DType::kFloat16);
      const Dropout dropout{rate, static_cast<const std::uint64_t*>(seed.get())};
      ASSERT_EQ(dropout_factors(dropout, factors.view(), nullptr).message, "");
      expect_matrix("factors", factors, [&](int row, int column) {
        const double exact = exact_dropout_factor(rate, kSeed, row, column);
        return Expected{exact, kFp32Error * exact};
      });
    }
  }
}

}  // namespace
}  // namespace freenorm
