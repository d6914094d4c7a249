// Checks a branch, and an affine for each sample.
#include "host/validate/branch.h"

namespace freenorm::detail {

void BranchChecker::branch(const Branch& branch) {
  with_prefix(
      [&] {
        if (branch.norm) {
          check_.norm(*branch.norm, columns_);
        }
        check_.dropout(branch.dropout);
        samples("scale", branch.scale, branch.scale && branch.scale->columns == 1 ? 1 : columns_);
      },
      "branch.");
}

void BranchChecker::saves(const BranchSaves& saves, const Branch& branch) const {
  check_.matrix("branch_saves.rows", saves.rows, rows_, columns_);
  check_.fp32_vector("branch_saves.rstd", saves.rstd, rows_);
  require(!saves.rstd || branch.norm,
          "branch_saves.rstd is present; expected none, as the branch has no norm");
}

void BranchChecker::affine(const SampleAffine& affine, const Norm& norm) {
  require(!affine.weight || !norm.weight,
          "sample_affine.weight is present; expected none, as the norm has a weight");
  require(!affine.bias || !norm.bias,
          "sample_affine.bias is present; expected none, as the norm has a bias");
  samples("sample_affine.weight", affine.weight, columns_);
  samples("sample_affine.bias", affine.bias, columns_);
}

void BranchChecker::samples(const char* name, const std::optional<ConstMatrix>& matrix,
                            std::int64_t columns) {
  if (!matrix) {
    return;
  }
  const std::int64_t samples = matrix->rows;
  check_.matrix(name, *matrix, samples, columns);
  require(samples > 0 ? rows_ % samples == 0 : rows_ == 0, name, " has ", samples,
          " rows; expected a divisor of the call's ", rows_);
  if (samples != 1) {
    require(samples_ == 1 || samples_ == samples, name, " has ", samples, " rows; expected 1, or ",
            samples_, " like the call's other matrices for each sample");
    samples_ = samples;
  }
}

}  // namespace freenorm::detail
