// A block with random options: normalize, then normalize_backward from what that saved, and both in
// fp64.
#pragma once

#include "../device/exact_dropout.h"
#include "freenorm/freenorm.h"
#include "random_operands.h"

namespace freenorm {

struct BlockCase {
  int samples;
  int sample_rows;
  int columns;
  unsigned seed = 0;
  double density = 0.6;  // The chance of each option. At 1, the block has them all.
  bool misaligns = false;
  bool skips_norm = false;
};

class RandomBlock {
 public:
  explicit RandomBlock(const BlockCase& chosen)
      : case_(chosen), operands_(rows_, chosen.misaligns, chosen.seed) {
    operands_.description() << case_.samples << " samples of " << case_.sample_rows << " x "
                            << columns_ << ", seed " << case_.seed;
    EXPECT_EQ(cudaMemcpy(device_seed_.get(), &seed_, sizeof seed_, cudaMemcpyDefault), cudaSuccess);
    x_ = operands_.input("x", rows_, columns_, 0.5F);
    residual_ = maybe_input("residual", rows_, columns_);
    choose_branch();
    if (!case_.skips_norm) {
      const int weight_samples = sample_count();
      norm_ = any_norm("norm", 0.01F, weight_samples, sample_count());
    }
  }

  void check_forward() {
    const auto with_norm = [&](const char* name, int rows, int columns,
                               std::optional<DType> dtype = {}) {
      return norm_ ? operands_.output(name, rows, columns, dtype) : Operand();
    };
    output_ = operands_.output("output", rows_, columns_);
    output_copy_ = norm_ ? maybe_output("output_copy", rows_, columns_) : Operand();
    sum_ = with_norm("sum", rows_, columns_);
    normalized_ = with_norm("normalized", rows_, columns_);
    mean_ = with_norm("mean", 1, rows_, DType::kFloat32);
    rstd_ = with_norm("rstd", 1, rows_, DType::kFloat32);
    if (branch_norm_ || scale_) {
      branch_rows_ = operands_.output("branch_saves.rows", rows_, columns_);
    }
    if (branch_norm_) {
      branch_rstd_ = operands_.output("branch_saves.rstd", 1, rows_, DType::kFloat32);
    }
    const NormalizeArguments arguments{.x = x_->view(),
                                       .norm = norm_ ? norm_->norm : Norm{},
                                       .residual = residual_.view(),
                                       .output = output_->view(),
                                       .sum = sum_.view(),
                                       .normalized = normalized_.view(),
                                       .mean = mean_.vector(),
                                       .rstd = rstd_.vector(),
                                       .branch = branch_,
                                       .branch_saves = {branch_rows_.view(), branch_rstd_.vector()},
                                       .sample_affine = norm_ ? norm_->affine : SampleAffine{},
                                       .output_copy = output_copy_.view(),
                                       .skips_norm = case_.skips_norm};
    ASSERT_EQ(normalize(arguments, nullptr).message, "");
    for (int row = 0; row < rows_; ++row) {
      expect_forward(row);
    }
    operands_.check_outputs();
  }

  // Follows check_forward.
  void check_backward(Launch launch = Launch::kDirectly) {
    grad_output_ = operands_.input("grad_output", rows_, columns_, 0.3F);
    grad_input_ = maybe_output("grad_input", rows_, columns_);
    grad_input_copy_ = maybe_output("grad_input_copy", rows_, columns_);
    grad_bias_ = maybe_output("grad_bias", 1, columns_);
    NormalizeBackwardArguments arguments{.grad_output = grad_output_->view(),
                                         .grad_input = grad_input_.view(),
                                         .grad_input_copy = grad_input_copy_.view(),
                                         .grad_bias = grad_bias_.vector(),
                                         .branch = choose_branch_backward(),
                                         .skips_norm = case_.skips_norm};
    if (norm_) {
      choose_norm_backward(arguments);
    }
    constexpr Entry<NormalizeBackwardArguments> kBackward{plan_normalize_backward,
                                                          normalize_backward};
    ASSERT_NO_FATAL_FAILURE(kBackward.run_guarded(arguments, launch));
    for (int row = 0; row < rows_; ++row) {
      expect_backward(row);
    }
    operands_.check_outputs();
  }

 private:
  struct RandomNorm {
    Norm norm;
    SampleAffine affine;
    int weight_samples;  // Zero if the parameter, and its gradient, is the norm's own vector.
    int bias_samples;
    Operand weight;
    Operand bias;
    Operand grad_weight;
    Operand grad_bias;
  };

  bool maybe() { return operands_.chance(case_.density); }
  Operand maybe_input(const char* name, int rows, int columns) {
    return maybe() ? operands_.input(name, rows, columns) : Operand();
  }
  Operand maybe_output(const char* name, int rows, int columns) {
    return maybe() ? operands_.output(name, rows, columns) : Operand();
  }

  int sample_count() { return maybe() ? case_.samples : operands_.chance(0.25) ? 1 : 0; }

  RandomNorm any_norm(const std::string& name, float eps, int weight_samples, int bias_samples) {
    RandomNorm made{};
    Norm& norm = made.norm;
    norm.kind = operands_.chance(0.5) ? NormKind::kRms : NormKind::kLayer;
    norm.eps = eps;
    norm.zero_centered = operands_.chance(0.5);
    operands_.description() << "\n  " << name << (norm.kind == NormKind::kRms ? ": RMS" : ": layer")
                            << (norm.zero_centered ? ", zero-centered" : "");
    made.weight_samples = weight_samples;
    made.bias_samples = bias_samples;
    made.weight = maybe_input("its weight", std::max(weight_samples, 1), columns_);
    made.bias = maybe_input("its bias", std::max(bias_samples, 1), columns_);
    place(made.weight, weight_samples, norm.weight, made.affine.weight);
    place(made.bias, bias_samples, norm.bias, made.affine.bias);
    return made;
  }

  template <class Shared, class PerSample>
  static void place(Operand operand, int samples, Shared& shared, PerSample& per_sample) {
    if (samples > 0) {
      per_sample = operand.view();
    } else {
      shared = operand.vector();
    }
  }

  void choose_branch() {
    if (maybe()) {
      branch_norm_ = any_norm("branch.norm", 0.03F, 0, 0);
      branch_.norm = branch_norm_->norm;
    }
    if (maybe()) {
      branch_.dropout = {operands_.chance(0.5) ? 0.1F : 0.6F,
                         static_cast<const std::uint64_t*>(device_seed_.get())};
      operands_.description() << "\n  dropout: " << branch_.dropout.rate;
    }
    const int scale_rows = maybe() ? case_.samples : 1;
    const int scale_columns = maybe() ? columns_ : 1;
    scale_ = maybe_input("branch.scale", scale_rows, scale_columns);
    branch_.scale = scale_.view();
  }

  BranchBackward choose_branch_backward() {
    grad_term_ = maybe_output("branch.grad_term", rows_, columns_);
    if (scale_) {
      grad_scale_ = maybe_output("branch.grad_scale", static_cast<int>(branch_.scale->rows),
                                 static_cast<int>(branch_.scale->columns));
    }
    BranchBackward backward{.branch = branch_,
                            .rows = branch_rows_.view(),
                            .rstd = branch_rstd_.vector(),
                            .grad_term = grad_term_.view(),
                            .grad_scale = grad_scale_.view()};
    if (branch_norm_) {
      branch_norm_->grad_weight = maybe_output("branch.grad_norm_weight", 1, columns_);
      branch_norm_->grad_bias = maybe_output("branch.grad_norm_bias", 1, columns_);
      backward.grad_norm_weight = branch_norm_->grad_weight.vector();
      backward.grad_norm_bias = branch_norm_->grad_bias.vector();
    }
    return backward;
  }

  void choose_norm_backward(NormalizeBackwardArguments& arguments) {
    RandomNorm& norm = *norm_;
    is_normalized_ = operands_.chance(0.5);
    operands_.description() << "\n  backward from " << (is_normalized_ ? "normalized" : "sum");
    grad_output_copy_ = maybe_input("grad_output_copy", rows_, columns_);
    grad_sum_ = maybe_input("grad_sum", rows_, columns_);
    norm.grad_weight =
        maybe_output("weight's gradient", std::max(norm.weight_samples, 1), columns_);
    norm.grad_bias = maybe_output("bias's gradient", std::max(norm.bias_samples, 1), columns_);
    arguments.x = (is_normalized_ ? normalized_ : sum_)->view();
    arguments.is_normalized = is_normalized_;
    if (!is_normalized_ && norm.norm.kind == NormKind::kLayer) {
      arguments.mean = mean_->vector();
    }
    arguments.rstd = rstd_->vector();
    arguments.norm = norm.norm;
    arguments.sample_affine = norm.affine;
    arguments.grad_output_copy = grad_output_copy_.view();
    arguments.grad_sum = grad_sum_.view();
    place(norm.grad_weight, norm.weight_samples, arguments.grad_norm_weight,
          arguments.grad_sample_weight);
    place(norm.grad_bias, norm.bias_samples, arguments.grad_norm_bias, arguments.grad_sample_bias);
  }

  // Each of these steps does nothing if its operand is absent.
  void add(BoundedRow& values, Operand terms, int row) const {
    if (terms) {
      values += terms.for_row(row, columns_);
    }
  }
  void multiply(BoundedRow& values, Operand factors, int row, bool adds_one = false) const {
    if (factors) {
      values *= factors.for_row(row, columns_, adds_one ? 1 : 0);
    }
  }
  void apply_affine(BoundedRow& values, const std::optional<RandomNorm>& norm, int row) const {
    if (norm) {
      multiply(values, norm->weight, row, norm->norm.zero_centered);
      add(values, norm->bias, row);
    }
  }
  void drop_out(BoundedRow& values, int row) const {
    if (branch_.dropout.rate > 0) {
      Row factors(columns_);
      for (int column = 0; column < columns_; ++column) {
        factors[column] = exact_dropout_factor(branch_.dropout.rate, seed_, row, column);
      }
      values *= factors;
    }
  }

  void expect_forward(int row) const {
    BoundedRow values{x_->row(row)};
    if (branch_norm_) {
      branch_rstd_.expect(0, row, values.normalize(branch_norm_->norm).second);
    }
    branch_rows_.expect(row, values);
    apply_affine(values, branch_norm_, row);
    drop_out(values, row);
    multiply(values, scale_, row);
    add(values, residual_, row);
    sum_.expect(row, values);
    if (norm_) {
      const auto [mean, rstd] = values.normalize(norm_->norm);
      mean_.expect(0, row, mean);
      rstd_.expect(0, row, rstd);
      normalized_.expect(row, values);
      apply_affine(values, norm_, row);
    }
    output_.expect(row, values);
    output_copy_.expect(row, values);
  }

  static double element(Operand vector, int row) { return vector->operator()(0, row); }

  static void expect_products(Operand sums, int row, BoundedRow gradient, const BoundedRow& other) {
    const double from_other = other.slack * largest_magnitude(gradient.values);
    gradient *= other.values;
    gradient.slack += from_other;
    sums.expect(row, gradient);
  }

  // `saved` is the norm's normalized rows, or is absent if `normalized` was found from its input.
  void through_norm(BoundedRow& gradient, const RandomNorm& norm, int row, const Row& normalized,
                    double rstd, Operand saved) const {
    expect_products(norm.grad_weight, row, gradient, {normalized});
    norm.grad_bias.expect(row, gradient);
    multiply(gradient, norm.weight, row, norm.norm.zero_centered);
    if (saved && saved->view().dtype != DType::kFloat32) {
      gradient.back_through_rounded(norm.norm, normalized, rstd);
    } else {
      gradient.back_through(norm.norm, normalized, rstd);
    }
  }

  void expect_backward(int row) const {
    BoundedRow gradient{grad_output_->row(row)};
    add(gradient, grad_output_copy_, row);
    if (norm_) {
      const double rstd = element(rstd_, row);
      const Row normalized = is_normalized_
                                 ? normalized_->row(row)
                                 : standardized(sum_->row(row), element(mean_, row), rstd);
      through_norm(gradient, *norm_, row, normalized, rstd,
                   is_normalized_ ? normalized_ : Operand());
    }
    add(gradient, grad_sum_, row);
    grad_input_.expect(row, gradient);
    grad_input_copy_.expect(row, gradient);
    drop_out(gradient, row);
    if (grad_scale_) {
      BoundedRow scaled{branch_rows_->row(row)};
      apply_affine(scaled, branch_norm_, row);
      expect_products(grad_scale_, row, gradient, scaled);
    }
    multiply(gradient, scale_, row);
    if (branch_norm_) {
      through_norm(gradient, *branch_norm_, row, branch_rows_->row(row), element(branch_rstd_, row),
                   branch_rows_);
    }
    grad_term_.expect(row, gradient);
    grad_bias_.expect(row, gradient);
  }

  BlockCase case_;
  int rows_ = case_.samples * case_.sample_rows;
  int columns_ = case_.columns;
  RandomOperands operands_;
  std::uint64_t seed_ = 0x9E3779B97F4A7C15 * (case_.seed + 1);
  DeviceMemory device_seed_ = poisoned(sizeof seed_);
  Branch branch_ = {};
  std::optional<RandomNorm> norm_;
  std::optional<RandomNorm> branch_norm_;
  bool is_normalized_ = false;
  Operand x_, residual_, scale_;
  Operand output_, output_copy_, sum_, normalized_, mean_, rstd_, branch_rows_, branch_rstd_;
  Operand grad_output_, grad_output_copy_, grad_sum_;
  Operand grad_input_, grad_input_copy_, grad_term_, grad_scale_, grad_bias_;
};

}  // namespace freenorm
