// norm_linear and fold on a GPU: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numbers>
#include <optional>
#include <vector>

#include "../norm/exact_norm.h"
#include "../support/gpu_checks.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

constexpr Entry<NormLinearArguments> kNormLinear{plan_norm_linear, norm_linear};

// No extent is a whole number of boxes.
constexpr int kK = 200;
constexpr std::array kWidths{264, 72};
constexpr int kManyRows = 301;
constexpr int kFewRows = 37;

enum class Layout : bool { kRowMajor, kTransposed };
enum class Weights : bool { kPlain, kFolded };
enum class Preactivation : bool { kDropped, kSaved };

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
    return {.kind = NormKind::kLayer, .weight = gain_.vector(), .bias = bias_.vector()};
  }

  [[nodiscard]] std::vector<Row> exact() const {
    std::vector<Row> rows = x_.rows();
    for (Row& row : rows) {
      row = times(exact_norm(row, NormKind::kLayer).normalized, gain_.row(0));
      std::ranges::transform(row, bias_.row(0), row.begin(), std::plus());
    }
    return rows;
  }

 private:
  GuardedMatrix x_;
  GuardedMatrix gain_{1, kK};
  GuardedMatrix bias_{1, kK};
};

// A linear with a bias, its output, and room to fold it.
class GuardedLinear {
 public:
  GuardedLinear(int m, int n, Layout layout, Preactivation preactivation, std::mt19937& random)
      : transposed_(layout == Layout::kTransposed),
        weight_(transposed_ ? kK : n, transposed_ ? n : kK),
        folded_(transposed_ ? kK : n, transposed_ ? n : kK),
        bias_(1, n),
        terms_(kFoldedTerms, n, 8, DType::kFloat32),
        output_(m, n) {
    weight_.randomize(0.07F, random);
    bias_.randomize(0.5F, random);
    if (preactivation == Preactivation::kSaved) {
      preactivation_.emplace(m, n);
    }
  }

  [[nodiscard]] Linear view(Weights weights) const {
    Linear linear{.weight = in_layout(weight_), .bias = bias_.vector(), .output = output_.view()};
    if (weights == Weights::kFolded) {
      linear = {.weight = in_layout(folded_), .output = output_.view(), .terms = terms_.view()};
    }
    if (preactivation_) {
      linear.preactivation = preactivation_->view();
    }
    return linear;
  }

  void fold_with(const Norm& norm) {
    const FoldArguments arguments{.norm = norm,
                                  .weight = in_layout(weight_),
                                  .bias = bias_.vector(),
                                  .folded_weight = in_layout(folded_),
                                  .terms = terms_.view()};
    ASSERT_EQ(fold(arguments, nullptr).message, "");
    folded_.download();
    terms_.download();
    EXPECT_TRUE(folded_.margin_is_untouched());
    EXPECT_TRUE(terms_.margin_is_untouched());
  }

  void expect_gelu_of_product(const std::vector<Row>& inputs) {
    expect_matrix("output", output_, [&](int row, int column) {
      const auto [total, slack] = product(inputs[row], column);
      // The total may also be rounded before the activation.
      return Expected{gelu(total), slack + 1.5 * kRounding * std::abs(total)};
    });
    if (preactivation_) {
      expect_matrix("preactivation", *preactivation_,
                    [&](int row, int column) { return product(inputs[row], column); });
    }
  }

 private:
  static constexpr double kRounding = rounding_of(DType::kBFloat16);

  [[nodiscard]] Matrix in_layout(const GuardedMatrix& stored) const {
    return transposed_ ? stored.view().transposed() : stored.view();
  }

  [[nodiscard]] Expected product(const Row& input, int column) const {
    double total = bias_(0, column);
    double squares = 0;
    for (int k = 0; k < kK; ++k) {
      const double term = input[k] * (transposed_ ? weight_(k, column) : weight_(column, k));
      total += term;
      squares += term * term;
    }
    // Rounding both operands makes independent errors, which add in quadrature; this is about eight
    // deviations of their sum.
    return {total, kRounding * 5 * std::sqrt(squares)};
  }

  bool transposed_;
  GuardedMatrix weight_;
  GuardedMatrix folded_;
  GuardedMatrix bias_;
  GuardedMatrix terms_;
  GuardedMatrix output_;
  std::optional<GuardedMatrix> preactivation_;
};

class NormLinearOnGpu : public OnGpu {
 protected:
  void check(Path path, int m, Weights weights,
             Preactivation preactivation = Preactivation::kDropped) {
    if ((path != Path::kUnfused || weights == Weights::kFolded) && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
    for (const Layout layout : {Layout::kRowMajor, Layout::kTransposed}) {
      SCOPED_TRACE(layout == Layout::kRowMajor ? "row-major weights" : "transposed weights");
      const NormedInput input(m, random_);
      GuardedLinear first(m, kWidths[0], layout, preactivation, random_);
      GuardedLinear second(m, kWidths[1], layout, preactivation, random_);
      Norm norm = input.norm();
      if (weights == Weights::kFolded) {
        first.fold_with(norm);
        second.fold_with(norm);
        norm = {.kind = norm.kind};
      }
      const std::array linears{first.view(weights), second.view(weights)};
      kNormLinear.run_guarded({.x = input.x(),
                               .norm = norm,
                               .linears = linears,
                               .activation = Activation::kGelu,
                               .request = {.path = path, .sm_count = 8}});
      first.expect_gelu_of_product(input.exact());
      second.expect_gelu_of_product(input.exact());
    }
  }

  void check_without_norm(const PlanRequest& request) {
    if (request.tile_rows > 0 && major_ != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
    GuardedMatrix x(kManyRows, kK);
    x.randomize(2, random_, 1);  // Far from normalized, so that a norm would show.
    GuardedLinear first(kManyRows, kWidths[0], Layout::kRowMajor, Preactivation::kSaved, random_);
    GuardedLinear second(kManyRows, kWidths[1], Layout::kRowMajor, Preactivation::kSaved, random_);
    const std::array linears{first.view(Weights::kPlain), second.view(Weights::kPlain)};
    kNormLinear.run_guarded({.x = x.view(),
                             .norm = {.kind = NormKind::kLayer},
                             .linears = linears,
                             .activation = Activation::kGelu,
                             .request = request,
                             .skips_norm = true});
    first.expect_gelu_of_product(x.rows());
    second.expect_gelu_of_product(x.rows());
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

TEST_F(NormLinearOnGpu, TheLazyPathSavesThePreactivation) {
  check(Path::kLazy, kManyRows, Weights::kPlain, Preactivation::kSaved);
}
TEST_F(NormLinearOnGpu, TheDecodePathSavesThePreactivation) {
  check(Path::kDecode, kFewRows, Weights::kPlain, Preactivation::kSaved);
}
TEST_F(NormLinearOnGpu, TheSecondPassFromFp32SavesThePreactivation) {
  check(Path::kUnfused, kManyRows, Weights::kFolded, Preactivation::kSaved);
}

TEST_F(NormLinearOnGpu, CublasSkipsTheNorm) { check_without_norm({.path = Path::kUnfused}); }
TEST_F(NormLinearOnGpu, ThePlainGemmSkipsTheNorm) {
  check_without_norm({.path = Path::kUnfused, .tile_rows = 128, .sm_count = 8});
}

}  // namespace
}  // namespace freenorm
