// linear_norm with a block's options on a GPU, on each path and with each tile.
#include <gtest/gtest.h>

#include "../device/exact_dropout.h"
#include "../support/random_operands.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

constexpr int kSamples = 3;
constexpr int kM = kSamples * 197;
constexpr DType kFloat = DType::kFloat32;

enum class Ending : std::uint8_t { kSum, kNorm, kNormInBothDTypes, kPostResidual };

// A call with random options, all of which the fused kernel takes.
class RandomCall {
 public:
  RandomCall(int k, int n, Ending ending, bool may_have_branch_norm, unsigned seed)
      : k_(k), n_(n), ending_(ending), operands_(kM, false, seed) {
    operands_.description() << "seed " << seed << ", ending " << static_cast<int>(ending);
    EXPECT_EQ(cudaMemcpy(device_seed_.get(), &kSeed, sizeof kSeed, cudaMemcpyDefault), cudaSuccess);
    x_.randomize(1, operands_.random(), 0.3F);
    weight_.randomize(0.2F, operands_.random(), 0.1F);
    residual_.randomize(2, operands_.random(), 1);
    call_ = {.x = x_.view(), .weight = weight_.view(), .bias = bias_.vector()};
    if (operands_.chance(0.75)) {
      call_.residual = residual_.view();
    }
    choose_branch(may_have_branch_norm);
    choose_ending();
  }

  void check(const PlanRequest& request) {
    call_.request = request;
    ASSERT_NO_FATAL_FAILURE(
        (Entry<LinearNormArguments>{plan_linear_norm, linear_norm}.run_guarded(call_)));
    const std::vector<Row> weights = weight_.rows();
    for (int row = 0; row < kM; ++row) {
      expect(row, weights);
    }
    operands_.check_outputs();
  }

 private:
  static constexpr std::uint64_t kSeed = 0xFEDCBA9876543210;

  bool maybe() { return operands_.chance(0.6); }
  Operand maybe_input(const char* name, int rows, int columns) {
    return maybe() ? operands_.input(name, rows, columns) : Operand();
  }
  NormKind any_kind() { return operands_.chance(0.5) ? NormKind::kRms : NormKind::kLayer; }

  void choose_branch(bool may_have_norm) {
    if (may_have_norm && maybe()) {
      branch_gain_ = maybe_input("branch.norm.weight", 1, n_);
      branch_bias_ = maybe_input("branch.norm.bias", 1, n_);
      call_.branch.norm = {any_kind(), branch_gain_.vector(), branch_bias_.vector(), 0.03F};
      branch_rstd_ = operands_.output("branch_saves.rstd", 1, kM, kFloat);
    }
    call_.branch.dropout = {maybe() ? 0.3F : 0, static_cast<std::uint64_t*>(device_seed_.get())};
    const int scale_rows = maybe() ? kSamples : 1;
    scale_ = maybe_input("branch.scale", scale_rows, maybe() ? n_ : 1);
    call_.branch.scale = scale_.view();
    branch_rows_ = maybe() ? operands_.output("branch_saves.rows", kM, n_, dtype_) : Operand();
    call_.branch_saves = {branch_rows_.view(), branch_rstd_.vector()};
  }

  void choose_ending() {
    const bool is_narrow = ending_ == Ending::kNorm || ending_ == Ending::kNormInBothDTypes;
    output_ = operands_.output("output", kM, n_, is_narrow ? dtype_ : stream_dtype_);
    call_.output = output_->view();
    if (ending_ == Ending::kSum) {
      call_.skips_norm = true;
      return;
    }
    call_.norm = {.kind = any_kind(), .eps = 0.01F, .zero_centered = maybe()};
    gain_ = maybe_input("sample_affine.weight", maybe() ? kSamples : 1, n_);
    shift_ = maybe_input("sample_affine.bias", maybe() ? kSamples : 1, n_);
    sum_ = maybe() ? operands_.output("sum", kM, n_, stream_dtype_) : Operand();
    sum_copy_ =
        operands_.chance(0.3) ? operands_.output("sum_copy", kM, n_, stream_dtype_) : Operand();
    mean_ = operands_.output("mean", 1, kM, kFloat);
    normalized_ = maybe() ? operands_.output("normalized", kM, n_, dtype_) : Operand();
    rstd_ = operands_.output("rstd", 1, kM, kFloat);
    if (ending_ == Ending::kNormInBothDTypes) {
      output_copy_ = operands_.output("output_copy", kM, n_, kFloat);
    } else if (ending_ == Ending::kPostResidual) {
      call_.post_residual = residual_.view();
    }
    call_.sample_affine = {gain_.view(), shift_.view()};
    call_.sum = sum_.view();
    call_.sum_copy = sum_copy_.view();
    call_.mean = mean_.vector();
    call_.normalized = normalized_.view();
    call_.rstd = rstd_.vector();
    call_.output_copy = output_copy_.view();
  }

  void apply(BoundedRow& values, int row, Operand gain, Operand bias, bool adds_one = false) const {
    if (gain) {
      values *= gain.for_row(row, n_, adds_one ? 1 : 0);
    }
    if (bias) {
      values += bias.for_row(row, n_);
    }
  }

  [[nodiscard]] BoundedRow sum_of(int row, const std::vector<Row>& weights) const {
    BoundedRow values{Row(n_), k_ * kFp32Error};
    Row factors(n_);
    const Row input = x_.row(row);
    for (int column = 0; column < n_; ++column) {
      values.values[column] = dot(input, weights[column]);
      factors[column] = exact_dropout_factor(call_.branch.dropout.rate, kSeed, row, column);
    }
    apply(values, row, {}, bias_);
    if (call_.request.path == Path::kUnfused) {
      values.slack += unfused_rounding_of(dtype_) * largest_magnitude(values.values);
    }
    if (call_.branch.norm) {
      branch_rstd_.expect(0, row, values.normalize(*call_.branch.norm).second);
    }
    branch_rows_.expect(row, values);
    apply(values, row, branch_gain_, branch_bias_);
    values *= factors;
    apply(values, row, scale_, {});
    if (call_.residual) {
      values += residual_.row(row);
    }
    return values;
  }

  void expect(int row, const std::vector<Row>& weights) const {
    BoundedRow values = sum_of(row, weights);
    if (call_.skips_norm) {
      output_.expect(row, values);
      return;
    }
    sum_.expect(row, values);
    sum_copy_.expect(row, values);
    const auto [mean, rstd] = values.normalize(call_.norm);
    mean_.expect(0, row, mean);
    rstd_.expect(0, row, rstd);
    // The rows for the 16-bit outputs wait in fp16, around a mean of their own.
    BoundedRow held{values.values, values.slack + 0x1p-10 * largest_magnitude(values.values)};
    normalized_.expect(row, held);
    for (BoundedRow* each : {&values, &held}) {
      apply(*each, row, gain_, shift_, call_.norm.zero_centered);
    }
    if (call_.post_residual) {
      values += residual_.row(row);
    }
    output_.expect(row, call_.output.dtype == kFloat ? values : held);
    output_copy_.expect(row, values);
  }

  int k_;
  int n_;
  Ending ending_;
  RandomOperands operands_;
  DType dtype_ = operands_.chance(0.5) ? DType::kBFloat16 : DType::kFloat16;
  DType stream_dtype_ = ending_ == Ending::kPostResidual || maybe() ? kFloat : dtype_;
  GuardedMatrix x_{kM, k_, 8, dtype_};
  GuardedMatrix weight_{n_, k_, 8, dtype_};
  GuardedMatrix residual_{kM, n_, 8, stream_dtype_};
  DeviceMemory device_seed_ = poisoned(sizeof kSeed);
  Operand bias_ = maybe_input("bias", 1, n_);
  Operand branch_gain_, branch_bias_, scale_, gain_, shift_;
  Operand branch_rows_, branch_rstd_, sum_, sum_copy_, normalized_, mean_, rstd_, output_,
      output_copy_;
  LinearNormArguments call_ = {};
};

class BlockOnGpu : public OnGpu {
 protected:
  // So few SMs that each CTA takes several tiles.
  void check(Path path, int n, int tile_columns) {
    if (path != Path::kUnfused && major_ != 9) {
      GTEST_SKIP() << "needs Hopper";
    }
    for (const Ending ending :
         {Ending::kSum, Ending::kNorm, Ending::kNormInBothDTypes, Ending::kPostResidual}) {
      // The pipeline has more stages than the first K has K-blocks, and fewer than the last.
      for (const int k : {56, 136, 456}) {
        SCOPED_TRACE(testing::Message() << n << " columns in tiles of " << tile_columns);
        const int sms = path == Path::kOneTile ? 2 : path == Path::kCluster ? 4 : 8;
        RandomCall(k, n, ending, path != Path::kCluster || tile_columns != 192, random_())
            .check({.path = path, .tile_columns = tile_columns, .sm_count = sms});
      }
    }
  }
};

TEST_F(BlockOnGpu, OneTileSpansARow) {
  for (const int columns : {128, 192}) {
    check(Path::kOneTile, columns - 8, columns);
  }
}

TEST_F(BlockOnGpu, AClusterSharesARow) {
  for (const int columns : {128, 192}) {
    check(Path::kCluster, columns + 72, columns);
  }
}

TEST_F(BlockOnGpu, PeersShareARowThroughGlobalMemory) {
  for (const int columns : {128, 192}) {
    check(Path::kGlobal, columns + 8, columns);
  }
}

TEST_F(BlockOnGpu, TheUnfusedPathAgrees) { check(Path::kUnfused, 72, 0); }

}  // namespace
}  // namespace freenorm
