// A branch and the vectors of each sample, lowered for kernels.
#pragma once

#include "device/dropout.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// A vector for each sample, or one value if `values` has one column. It is absent if it has none.
struct SampleVectors {
  ConstMatrix values = {};
  int rows_per_sample = 1;

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_present() const { return values.columns > 0; }
  // `row` counts from the first of the whole call.
  [[nodiscard]] FREENORM_HOST_DEVICE int sample_of(int row) const { return row / rows_per_sample; }

  // The vector of a row's sample. It is empty if these are absent.
  [[nodiscard]] FREENORM_HOST_DEVICE ConstVector of_row(int row) const {
    const std::int64_t first = is_present() ? sample_of(row) * values.row_stride : 0;
    return {static_cast<const std::byte*>(values.data) + first * size_of(values.dtype),
            values.dtype, values.columns};
  }
};

// How a call's rows divide into the shortest samples that any of its vectors have.
struct SampleRows {
  int rows;
  int per_sample;

  // A row past the last belongs to the last sample.
  [[nodiscard]] FREENORM_HOST_DEVICE int start_of_sample(int row) const {
    return (row < rows ? row : rows - 1) / per_sample * per_sample;
  }
};

// `rows` are those of the whole call.
inline SampleVectors lower(const std::optional<ConstMatrix>& values, std::int64_t rows) {
  if (!values || rows == 0) {
    return {};
  }
  return {*values, static_cast<int>(rows / values->rows)};
}

// A norm's weight and bias, whether they belong to each sample or to all.
struct SampleAffineParams {
  SampleVectors weight = {};
  SampleVectors bias = {};
  float gain_offset = 1;  // The gain is gain_offset plus the weight, if there is one.
};

inline SampleAffineParams lower(const Norm& norm, const SampleAffine& affine, std::int64_t rows) {
  const auto either = [&](const std::optional<ConstVector>& shared,
                          const std::optional<ConstMatrix>& own) {
    return lower(shared ? ConstMatrix{shared->data, shared->dtype, 1, shared->size} : own, rows);
  };
  return {.weight = either(norm.weight, affine.weight),
          .bias = either(norm.bias, affine.bias),
          .gain_offset = norm.zero_centered || !(norm.weight || affine.weight) ? 1.0F : 0.0F};
}

struct BranchParams {
  bool has_norm = false;
  NormParams norm = {};
  DropoutParams dropout = {};
  SampleVectors scale = {};
};

inline BranchParams lower(const Branch& branch, std::int64_t rows) {
  return {.has_norm = branch.norm.has_value(),
          .norm = lower(branch.norm.value_or(Norm{})),
          .dropout = lower(branch.dropout),
          .scale = lower(branch.scale, rows)};
}

inline bool is_present(const Branch& branch) {
  return branch.norm || branch.dropout.rate > 0 || branch.scale;
}

inline bool is_present(const SampleAffine& affine) { return affine.weight || affine.bias; }

}  // namespace freenorm::detail
