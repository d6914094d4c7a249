// norm_linear and fold on a GPU: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "freenorm/freenorm.h"
#include "on_gpu.h"

namespace freenorm {
namespace {

// No extent is a whole number of boxes.
constexpr int kK = 200;
constexpr std::array kWidths{264, 72};
constexpr int kManyRows = 301;
constexpr int kFewRows = 37;

enum class Layout : bool { kRowMajor, kTransposed };
enum class Weights : bool { kPlain, kFolded };

ConstVector as_vector(const GuardedMatrix& row) {
  const Matrix view = row.view();
  return {view.data, view.dtype, view.columns};
}

double gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }

// A LayerNorm with a gain and a bias, and its input.
class NormedInput {
 public:
  NormedInput(int m, std::mt19937& random) : x_(m, kK) {
    x_.randomize(2, random, 1);
    gain_.randomize(0.3F, random, 1);
    bias_.randomize(0.3F, random);
  }

  [[nodiscard]] Matrix x() const { return x_.view(); }
  [[nodiscard]] Norm norm() const {
    return {.kind = NormKind::kLayer, .weight = as_vector(gain_), .bias = as_vector(bias_)};
  }

  [[nodiscard]] std::vector<double> exact(int row) const {
    double mean = 0;
    double variance = 0;
    for (int k = 0; k < kK; ++k) {
      mean += x_(row, k) / kK;
    }
    for (int k = 0; k < kK; ++k) {
      variance += std::pow(x_(row, k) - mean, 2) / kK;
    }
    std::vector<double> normalized(kK);
    for (int k = 0; k < kK; ++k) {
      normalized[k] = (x_(row, k) - mean) / std::sqrt(variance + 1e-5) * gain_(0, k) + bias_(0, k);
    }
    return normalized;
  }

 private:
  GuardedMatrix x_;
  GuardedMatrix gain_{1, kK};
  GuardedMatrix bias_{1, kK};
};

// A linear with a bias, its output, and room to fold it.
class GuardedLinear {
 public:
  GuardedLinear(int m, int n, Layout layout, std::mt19937& random)
      : transposed_(layout == Layout::kTransposed),
        weight_(transposed_ ? kK : n, transposed_ ? n : kK),
        folded_(transposed_ ? kK : n, transposed_ ? n : kK),
        bias_(1, n),
        terms_(kFoldedTerms, 2 * n),
        output_(m, n) {
    weight_.randomize(0.07F, random);
    bias_.randomize(0.5F, random);
  }

  [[nodiscard]] Linear view(Weights weights) const {
    if (weights == Weights::kFolded) {
      return {.weight = in_layout(folded_), .output = output_.view(), .terms = terms()};
    }
    return {.weight = in_layout(weight_), .bias = as_vector(bias_), .output = output_.view()};
  }

  void fold_with(const Norm& norm) {
    const FoldArguments arguments{.norm = norm,
                                  .weight = in_layout(weight_),
                                  .bias = as_vector(bias_),
                                  .folded_weight = in_layout(folded_),
                                  .terms = terms()};
    ASSERT_EQ(fold(arguments, nullptr).message, "");
    folded_.download();
    terms_.download();
    EXPECT_TRUE(folded_.margin_is_untouched());
    EXPECT_TRUE(terms_.margin_is_untouched());
  }

  void expect_gelu_of_product(const NormedInput& input) {
    output_.download();
    EXPECT_TRUE(output_.margin_is_untouched());
    const Matrix shape = output_.view();
    for (int row = 0; row < shape.rows; ++row) {
      const std::vector<double> normalized = input.exact(row);
      for (int column = 0; column < shape.columns; ++column) {
        double total = bias_(0, column);
        double squares = 0;
        for (int k = 0; k < kK; ++k) {
          const double term =
              normalized[k] * (transposed_ ? weight_(k, column) : weight_(column, k));
          total += term;
          squares += term * term;
        }
        // Rounding both operands makes independent errors, which add in quadrature; this is about
        // eight deviations of their sum. The total may be rounded before and after the activation.
        constexpr double kRounding = 1.0 / 256;
        const double tolerance = kRounding * (5 * std::sqrt(squares) + 2.5 * std::abs(total));
        ASSERT_NEAR(output_(row, column), gelu(total), tolerance) << row << ", " << column;
      }
    }
  }

 private:
  [[nodiscard]] Matrix in_layout(const GuardedMatrix& stored) const {
    return transposed_ ? stored.view().transposed() : stored.view();
  }

  [[nodiscard]] Matrix terms() const {
    const Matrix halves = terms_.view();
    return {halves.data, DType::kFloat32, halves.rows, halves.columns / 2, halves.row_stride / 2};
  }

  bool transposed_;
  GuardedMatrix weight_;
  GuardedMatrix folded_;
  GuardedMatrix bias_;
  GuardedMatrix terms_;  // Two elements for each float.
  GuardedMatrix output_;
};

void run_in_guarded_workspace(const NormLinearArguments& arguments) {
  Plan plan;
  ASSERT_EQ(plan_norm_linear(arguments, plan).message, "");
  ASSERT_EQ(plan.path, arguments.request.path);
  std::vector<unsigned char> guard(4096);
  const DeviceMemory workspace = poisoned(plan.workspace_bytes + guard.size());
  ASSERT_EQ(norm_linear(arguments, {workspace.get(), plan.workspace_bytes}, nullptr).message, "");
  const std::byte* end = static_cast<std::byte*>(workspace.get()) + plan.workspace_bytes;
  ASSERT_EQ(cudaMemcpy(guard.data(), end, guard.size(), cudaMemcpyDefault), cudaSuccess);
  EXPECT_EQ(guard, std::vector<unsigned char>(guard.size(), 0xFF));
}

class NormLinearOnGpu : public OnGpu {
 protected:
  void check(Path path, int m, Weights weights) {
    if ((path != Path::kUnfused || weights == Weights::kFolded) && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
    for (const Layout layout : {Layout::kRowMajor, Layout::kTransposed}) {
      SCOPED_TRACE(layout == Layout::kRowMajor ? "row-major weights" : "transposed weights");
      const NormedInput input(m, random_);
      GuardedLinear first(m, kWidths[0], layout, random_);
      GuardedLinear second(m, kWidths[1], layout, random_);
      Norm norm = input.norm();
      if (weights == Weights::kFolded) {
        first.fold_with(norm);
        second.fold_with(norm);
        norm = {.kind = norm.kind};
      }
      const std::array linears{first.view(weights), second.view(weights)};
      run_in_guarded_workspace({.x = input.x(),
                                .norm = norm,
                                .linears = linears,
                                .activation = Activation::kGelu,
                                .request = {.path = path, .sm_count = 8}});
      first.expect_gelu_of_product(input);
      second.expect_gelu_of_product(input);
    }
  }
};

TEST_F(NormLinearOnGpu, TheLazyPathAgrees) { check(Path::kLazy, kManyRows, Weights::kPlain); }
TEST_F(NormLinearOnGpu, TheDecodePathAgrees) { check(Path::kDecode, kFewRows, Weights::kPlain); }
TEST_F(NormLinearOnGpu, TheUnfusedPathAgrees) { check(Path::kUnfused, kManyRows, Weights::kPlain); }

TEST_F(NormLinearOnGpu, TheLazyPathTakesAFold) { check(Path::kLazy, kManyRows, Weights::kFolded); }
TEST_F(NormLinearOnGpu, TheDecodePathTakesAFold) {
  check(Path::kDecode, kFewRows, Weights::kFolded);
}
TEST_F(NormLinearOnGpu, TheUnfusedPathTakesAFold) {
  check(Path::kUnfused, kManyRows, Weights::kFolded);
}

}  // namespace
}  // namespace freenorm
