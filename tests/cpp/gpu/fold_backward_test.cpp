// fold_backward on a GPU: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include <vector>

#include "../support/gpu_checks.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

constexpr Entry<FoldBackwardArguments> kBackward{plan_fold_backward, fold_backward};

enum class Gain : bool { kPlain, kZeroCentered };

class FoldBackwardOnGpu : public OnGpu {
 protected:
  void check(const Extents& extents, Gain form = Gain::kPlain) {
    SCOPED_TRACE(testing::Message() << extents.rows << " x " << extents.columns);
    GuardedMatrix gain = extents.per_column(DType::kBFloat16);
    GuardedMatrix shift = extents.per_column(DType::kFloat32);
    GuardedMatrix weight = extents.matrix(DType::kBFloat16);
    GuardedMatrix grad_folded = extents.matrix(DType::kFloat32);
    GuardedMatrix grad_bias = extents.per_row(DType::kFloat32);
    for (GuardedMatrix* input : {&gain, &shift, &weight, &grad_folded, &grad_bias}) {
      input->randomize(1, random_);
    }
    GuardedMatrix grad_weight = extents.matrix(DType::kBFloat16);
    GuardedMatrix grad_gain = extents.per_column(DType::kFloat32);
    GuardedMatrix grad_shift = extents.per_column(DType::kFloat16);
    const Norm norm{.weight = gain.vector(),
                    .bias = shift.vector(),
                    .zero_centered = form == Gain::kZeroCentered};
    ASSERT_NO_FATAL_FAILURE(kBackward.run_guarded({.norm = norm,
                                                   .weight = weight.view(),
                                                   .grad_folded = grad_folded.view(),
                                                   .grad_bias = grad_bias.vector(),
                                                   .grad_weight = grad_weight.view(),
                                                   .grad_norm_weight = grad_gain.vector(),
                                                   .grad_norm_bias = grad_shift.vector()}));
    expect_matrix("grad_weight", grad_weight, [&](int row, int column) {
      Expected total;
      total += {grad_folded(row, column) * (gain(0, column) + (norm.zero_centered ? 1 : 0))};
      total += {grad_bias(0, row) * shift(0, column)};
      return total;
    });
    std::vector<Expected> exact_gain(extents.columns);
    std::vector<Expected> exact_shift(extents.columns);
    for (int row = 0; row < extents.rows; ++row) {
      for (int column = 0; column < extents.columns; ++column) {
        exact_gain[column] += {weight(row, column) * grad_folded(row, column)};
        exact_shift[column] += {weight(row, column) * grad_bias(0, row)};
      }
    }
    expect_vector("grad_norm_weight", grad_gain, exact_gain);
    expect_vector("grad_norm_bias", grad_shift, exact_shift);
  }
};

TEST_F(FoldBackwardOnGpu, AgreesAtEveryWidth) {
  for (const Extents& extents : {Extents{301, 24}, {72, 1000}, {137, 8200}}) {
    check(extents);
  }
}

TEST_F(FoldBackwardOnGpu, RowsMayHaveAnyWidthAndPadding) {
  check({301, 5});
  check({37, 1000, 3});
}

TEST_F(FoldBackwardOnGpu, AZeroCenteredGainAddsOne) { check({72, 200}, Gain::kZeroCentered); }

// A sum of no terms has no slack.
TEST_F(FoldBackwardOnGpu, AWeightWithoutRowsSumsToExactZeros) { check({0, 200}); }

}  // namespace
}  // namespace freenorm
