// What the GEMM kernel requires of any operation's matrices, and the reasons that a plan gives.
#pragma once

#include <optional>

#include "device/layout.h"

namespace freenorm::detail {

inline constexpr const char* kMisaligned =
    "the fused kernels need every row to start at a multiple of 16 bytes";

inline constexpr const char* kEmptyK = "there is nothing to multiply";
inline constexpr const char* kMixedLayouts = "the fused kernels need all the weights in one layout";
inline constexpr const char* kTooManyWeights =
    "the fused kernels take up to 8 weights, with as many rows in all as one may have";

template <class View>
bool is_mappable(const std::optional<View>& view) {
  return !view || suits_tensor_map(*view);
}

template <class View>
bool has_dtype(const std::optional<View>& view, DType dtype) {
  return !view || view->dtype == dtype;
}

// Why the GEMM cannot take this [N, K] weight, or null if it can.
const char* why_weight_unsupported(const ConstMatrix& weight);

}  // namespace freenorm::detail
