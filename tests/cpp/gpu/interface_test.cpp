// The public interface on a GPU, with no PyTorch: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "../support/expected.h"
#include "../support/on_gpu.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

// Checks `sum` against `exact(row, column)` and `output` against its RMSNorm, and both margins.
// The product may be off by `slack`.
template <class Exact>
void expect_results(GuardedMatrix& output, GuardedMatrix& sum, double slack, Exact exact) {
  output.download();
  sum.download();
  const Matrix shape = output.view();
  ASSERT_EQ(output.elements_written(), shape.rows * shape.columns);
  ASSERT_EQ(sum.elements_written(), shape.rows * shape.columns);
  for (int row = 0; row < shape.rows; ++row) {
    std::vector<double> values;
    double mean_square = 0;
    for (int column = 0; column < shape.columns; ++column) {
      values.push_back(exact(row, column));
      mean_square += values.back() * values.back() / static_cast<double>(shape.columns);
    }
    for (int column = 0; column < shape.columns; ++column) {
      const double normalized = values[column] / std::sqrt(mean_square + 1e-5);
      ASSERT_NEAR(sum(row, column), values[column], 0.004 * std::abs(values[column]) + slack);
      ASSERT_NEAR(output(row, column), normalized, 0.0045 * std::abs(normalized) + slack);
    }
  }
}

class LinearNormOnGpu : public OnGpu {
 protected:
  void check_linear_norm(Path request, Path expected, int n, int margin = 8) {
    if (expected != Path::kUnfused && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
    constexpr int kM = 301;
    constexpr int kK = 72;
    GuardedMatrix x(kM, kK, margin);
    GuardedMatrix weight(n, kK, margin);
    GuardedMatrix residual(kM, n, margin);
    GuardedMatrix output(kM, n, margin);
    GuardedMatrix sum(kM, n, margin);
    x.randomize(1, random_);
    weight.randomize(0.1F, random_);
    residual.randomize(1, random_);
    const LinearNormArguments arguments{.x = x.view(),
                                        .weight = weight.view(),
                                        .norm = {.kind = NormKind::kRms},
                                        .residual = residual.view(),
                                        .output = output.view(),
                                        .sum = sum.view(),
                                        .request = {.path = request, .sm_count = 8}};
    Plan plan;
    ASSERT_EQ(plan_linear_norm(arguments, plan).message, "");
    ASSERT_EQ(plan.path, expected);
    const DeviceMemory workspace = poisoned(plan.workspace_bytes + 1);
    // The second call finds the first one's messages in the workspace.
    for (int call = 0; call < 2; ++call) {
      x.randomize(1, random_);
      ASSERT_EQ(linear_norm(arguments, {workspace.get(), plan.workspace_bytes}, nullptr).message,
                "");
      constexpr double kLargestProduct = 5;
      const double slack = expected == Path::kUnfused
                               ? kLargestProduct * unfused_rounding_of(DType::kBFloat16)
                               : 1e-5;
      expect_results(output, sum, slack, [&](int row, int column) {
        double total = residual(row, column);
        for (int k = 0; k < kK; ++k) {
          total += x(row, k) * weight(column, k);
        }
        return total;
      });
    }
  }
};

TEST_F(LinearNormOnGpu, OneTileSpansARow) {
  check_linear_norm(Path::kOneTile, Path::kOneTile, 200);
}
TEST_F(LinearNormOnGpu, AClusterSharesARow) {
  check_linear_norm(Path::kCluster, Path::kCluster, 520);
}
TEST_F(LinearNormOnGpu, TheGridSharesARow) {
  check_linear_norm(Path::kGlobal, Path::kGlobal, 1032);
}
TEST_F(LinearNormOnGpu, TheUnfusedPathAgrees) {
  check_linear_norm(Path::kUnfused, Path::kUnfused, 520);
}
TEST_F(LinearNormOnGpu, MisalignedRowsRunUnfused) {
  check_linear_norm(Path::kFastest, Path::kUnfused, 520, 3);
}

TEST_F(OnGpu, TheNormAloneStaysInsideItsOutputs) {
  for (const int columns : {5, 24, 1000, 17000}) {
    GuardedMatrix x(37, columns);
    GuardedMatrix output(37, columns);
    GuardedMatrix sum(37, columns);
    x.randomize(1, random_);
    const Status status = normalize(
        {.x = x.view(), .residual = x.view(), .output = output.view(), .sum = sum.view()}, nullptr);
    ASSERT_EQ(status.message, "");
    expect_results(output, sum, 1e-5, [&](int row, int column) { return 2 * x(row, column); });
  }
}

}  // namespace
}  // namespace freenorm
