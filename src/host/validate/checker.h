// The checks that the validation of every operation is made of. Each throws an Error that names
// the argument at fault.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "device/layout.h"
#include "freenorm/dropout.h"
#include "freenorm/norm_linear.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {

// Planning reads no memory, and so may be given null pointers.
enum class Purpose : std::uint8_t { kPlan, kRun };

void validate_extents(const char* name, std::int64_t rows, std::int64_t columns);
void validate(Workspace workspace, std::size_t needed_bytes);

constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
    case DType::kFloat32:
      return "fp32";
  }
  return "an unknown dtype";
}

// Checks that `dtype` is one of those that any tensor may have.
inline void require_known(const char* name, DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kFloat32:
      return;
  }
  fail(StatusCode::kInvalidArgument, name, " has ", name_of(dtype),
       "; expected bf16, fp16 or fp32");
}

inline void require_half(const char* name, DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return;
    case DType::kFloat32:
      break;
  }
  fail(StatusCode::kInvalidArgument, name, " is ", name_of(dtype), "; expected bf16 or fp16");
}

inline void require_fp32(const char* name, DType dtype) {
  require(dtype == DType::kFloat32, name, " is ", name_of(dtype), "; expected fp32");
}

inline void require_dtype(const char* name, DType dtype, const char* model, DType expected) {
  require(dtype == expected, name, " is ", name_of(dtype), "; expected ", name_of(expected),
          " like ", model);
}

inline void require_known(Activation activation) {
  require(activation <= Activation::kHardswish, "activation is ", static_cast<int>(activation),
          "; expected a member of Activation");
}

// Puts `parts` before the message of any error from `check`.
template <class Check, class... Parts>
void with_prefix(Check check, const Parts&... parts) {
  try {
    check();
  } catch (const Error& error) {
    fail(error.code(), parts..., error.what());
  }
}

class Checker {
 public:
  explicit Checker(Purpose purpose) : purpose_(purpose) {}

  void matrix(const char* name, const ConstMatrix& matrix, std::int64_t rows,
              std::int64_t columns) const {
    require(matrix.rows == rows && matrix.columns == columns, name, " has shape [", matrix.rows,
            ", ", matrix.columns, "]; expected [", rows, ", ", columns, "]");
    validate_extents(name, rows, columns);
    require(is_row_major(matrix), name, " has strides (", matrix.row_stride, ", ",
            matrix.column_stride, "); expected contiguous rows that do not overlap");
    memory(name, matrix.data, matrix.dtype, rows * columns);
  }

  template <class View>
  void matrix(const char* name, const std::optional<View>& view, std::int64_t rows,
              std::int64_t columns) const {
    if (view) {
      matrix(name, *view, rows, columns);
    }
  }

  // Checks a weight, which may have either layout. `k` is the width of the input.
  void weight(const char* name, const ConstMatrix& weight, std::int64_t k,
              const char* input = "x") const {
    require(weight.columns == k, name, " has shape [", weight.rows, ", ", weight.columns,
            "]; expected [", weight.rows, ", ", k, "] to match ", input);
    const ConstMatrix stored = as_stored(weight);
    require(is_row_major(stored), name, " has strides (", weight.row_stride, ", ",
            weight.column_stride, "); expected contiguous rows or columns that do not overlap");
    matrix(name, stored, stored.rows, stored.columns);
  }

  void terms(const char* name, const ConstMatrix& terms, std::int64_t n) const {
    matrix(name, terms, kFoldedTerms, n);
    require_fp32(name, terms.dtype);
  }

  void vector(const char* name, const std::optional<ConstVector>& vector, std::int64_t size) const {
    if (vector) {
      require(vector->size == size, name, " has size ", vector->size, "; expected ", size);
      memory(name, vector->data, vector->dtype, size);
    }
  }

  void fp32_vector(const char* name, const std::optional<ConstVector>& values,
                   std::int64_t size) const {
    vector(name, values, size);
    if (values) {
      require_fp32(name, values->dtype);
    }
  }

  // Errors say "norm.eps" and the like, after `prefix`.
  void norm(const Norm& norm, std::int64_t columns, const char* prefix = "") const {
    with_prefix(
        [&] {
          require(norm.kind == NormKind::kRms || norm.kind == NormKind::kLayer, "norm.kind is ",
                  static_cast<int>(norm.kind), "; expected kRms or kLayer");
          require(std::isfinite(norm.eps) && norm.eps >= 0, "norm.eps is ", norm.eps,
                  "; expected a finite number that is not negative");
          vector("norm.weight", norm.weight, columns);
          vector("norm.bias", norm.bias, columns);
        },
        prefix);
  }

  void dropout(const Dropout& dropout) const {
    require(0 <= dropout.rate && dropout.rate <= 1, "dropout.rate is ", dropout.rate,
            "; expected 0 to 1");
    memory("dropout.seed", dropout.seed, sizeof(*dropout.seed), dropout.rate > 0 ? 1 : 0);
  }

  void memory(const char* name, const void* data, DType dtype, std::int64_t elements) const {
    require_known(name, dtype);
    memory(name, data, size_of(dtype), elements);
  }

  void memory(const char* name, const void* data, int element_bytes, std::int64_t elements) const {
    require(data != nullptr || elements == 0 || purpose_ == Purpose::kPlan, name,
            " has null data; expected device memory");
    require(is_aligned(data, element_bytes), name, " starts at ", data,
            "; expected a multiple of its element size");
  }

 private:
  Purpose purpose_;
};

// Calls `check(linear)` for each, and names the one at fault.
template <class Linear, class Check>
void check_each(std::span<const Linear> linears, Check check) {
  require(!linears.empty(), "linears is empty; expected at least one");
  for (std::size_t i = 0; i < linears.size(); ++i) {
    with_prefix([&] { check(linears[i]); }, "linears[", i, "].");
  }
}

}  // namespace freenorm::detail
