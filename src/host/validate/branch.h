// Checks the options that every call with a sum has: a branch, and an affine for each sample.
#pragma once

#include "host/validate/checker.h"

namespace freenorm::detail {

// Checks the options of one call, whose matrices are [rows, columns].
class BranchChecker {
 public:
  BranchChecker(const Checker& check, std::int64_t rows, std::int64_t columns)
      : check_(check), rows_(rows), columns_(columns) {}

  void branch(const Branch& branch);
  void saves(const BranchSaves& saves, const Branch& branch) const;
  void affine(const SampleAffine& affine, const Norm& norm);

  // A matrix with a row for each sample.
  void samples(const char* name, const std::optional<ConstMatrix>& matrix, std::int64_t columns);

 private:
  Checker check_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t samples_ = 1;  // Those of the first matrix that had several.
};

// For an argument that has no meaning with `skips_norm`.
inline void require_absent_without_norm(const char* name, bool is_present) {
  require(!is_present, name, " is present; expected none, as skips_norm is set");
}

// Checks what NormalizeArguments and LinearNormArguments share of these options.
template <class Arguments>
void validate_block_options(const Arguments& arguments, const Checker& check, std::int64_t rows,
                            std::int64_t columns) {
  BranchChecker options(check, rows, columns);
  options.branch(arguments.branch);
  options.saves(arguments.branch_saves, arguments.branch);
  options.affine(arguments.sample_affine, arguments.norm);
  check.matrix("output_copy", arguments.output_copy, rows, columns);
  if (arguments.skips_norm) {
    require_absent_without_norm("norm.weight", arguments.norm.weight.has_value());
    require_absent_without_norm("norm.bias", arguments.norm.bias.has_value());
    require_absent_without_norm("sample_affine.weight", arguments.sample_affine.weight.has_value());
    require_absent_without_norm("sample_affine.bias", arguments.sample_affine.bias.has_value());
    require_absent_without_norm("sum", arguments.sum.has_value());
    require_absent_without_norm("normalized", arguments.normalized.has_value());
    require_absent_without_norm("mean", arguments.mean.has_value());
    require_absent_without_norm("rstd", arguments.rstd.has_value());
    require_absent_without_norm("output_copy", arguments.output_copy.has_value());
  }
}

}  // namespace freenorm::detail
