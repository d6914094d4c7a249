// The public interface on a GPU, with no PyTorch: fp64 references, poisoned memory, guard bands.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

// All ones: a NaN in every dtype.
DeviceMemory poisoned(std::size_t bytes) {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, bytes), cudaSuccess);
  EXPECT_EQ(cudaMemset(data, 0xFF, bytes), cudaSuccess);
  return {data, cudaFree};
}

// A bf16 matrix with a margin of NaNs on every side, and its copy on the host.
class GuardedMatrix {
 public:
  GuardedMatrix(int rows, int columns, int margin = 8)
      : rows_(rows),
        columns_(columns),
        margin_(margin),
        host_(index(rows + margin, 0)),
        device_(poisoned(bytes())) {
    download();
  }

  void randomize(float deviation, std::mt19937& random) {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        host_[index(row, column)] = std::normal_distribution(0.0F, deviation)(random);
      }
    }
    EXPECT_EQ(cudaMemcpy(device_.get(), host_.data(), bytes(), cudaMemcpyDefault), cudaSuccess);
  }

  void download() {
    EXPECT_EQ(cudaMemcpy(host_.data(), device_.get(), bytes(), cudaMemcpyDefault), cudaSuccess);
  }

  [[nodiscard]] Matrix view() const {
    return {static_cast<__nv_bfloat16*>(device_.get()) + index(0, 0), DType::kBFloat16, rows_,
            columns_, columns_ + 2 * margin_};
  }

  double operator()(int row, int column) const {
    return static_cast<float>(host_[index(row, column)]);
  }

  [[nodiscard]] int elements_written() const {
    int count = 0;
    for (const __nv_bfloat16_raw element : host_) {
      count += element.x != 0xFFFF ? 1 : 0;
    }
    return count;
  }

 private:
  [[nodiscard]] std::size_t index(int row, int column) const {
    return static_cast<std::size_t>(row + margin_) * (columns_ + 2 * margin_) + column + margin_;
  }
  [[nodiscard]] std::size_t bytes() const { return host_.size() * sizeof(__nv_bfloat16); }

  int rows_;
  int columns_;
  int margin_;
  std::vector<__nv_bfloat16> host_;
  DeviceMemory device_;
};

// Checks `sum` against `exact(row, column)` and `output` against its RMSNorm, and both margins.
template <class Exact>
void expect_results(GuardedMatrix& output, GuardedMatrix& sum, Exact exact) {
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
      ASSERT_NEAR(sum(row, column), values[column], 0.004 * std::abs(values[column]) + 1e-5);
      ASSERT_NEAR(output(row, column), normalized, 0.0045 * std::abs(normalized) + 1e-5);
    }
  }
}

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (cudaDeviceGetAttribute(&major_, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess ||
        major_ < 8) {
      GTEST_SKIP() << "needs an Ampere GPU or a later one";
    }
  }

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
      expect_results(output, sum, [&](int row, int column) {
        double total = residual(row, column);
        for (int k = 0; k < kK; ++k) {
          total += x(row, k) * weight(column, k);
        }
        return total;
      });
    }
  }

  int major_ = 0;
  std::mt19937 random_{0};
};

TEST_F(OnGpu, OneTileSpansARow) { check_linear_norm(Path::kOneTile, Path::kOneTile, 200); }
TEST_F(OnGpu, AClusterSharesARow) { check_linear_norm(Path::kCluster, Path::kCluster, 520); }
TEST_F(OnGpu, TheGridSharesARow) { check_linear_norm(Path::kGlobal, Path::kGlobal, 1032); }
TEST_F(OnGpu, TheUnfusedPathAgrees) { check_linear_norm(Path::kUnfused, Path::kUnfused, 520); }
TEST_F(OnGpu, MisalignedRowsRunUnfused) {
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
    expect_results(output, sum, [&](int row, int column) { return 2 * x(row, column); });
  }
}

}  // namespace
}  // namespace freenorm
