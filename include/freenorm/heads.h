// A norm for each head, and RoPE. Going forward, they are an option of norm_linear.
#pragma once

#include <cstdint>
#include <optional>

#include "freenorm/attention.h"
#include "freenorm/norm.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

inline constexpr std::int64_t kMaxHeadSize = 4096;

// Each vector is [head_size], has any dtype, and is applied in fp32.
struct HeadAffine {
  std::optional<ConstVector> weight = {};
  std::optional<ConstVector> bias = {};
};

// A norm over each head. All the query heads share one affine, and all the key heads another.
struct HeadNorm {
  NormKind kind = NormKind::kRms;
  HeadAffine query = {};
  HeadAffine key = {};
  float eps = 1e-5F;
  bool zero_centered = false;  // A gain is 1 + weight.
};

// Adjacent indices in device memory.
struct Positions {
  const void* data = nullptr;
  IndexType type = IndexType::kInt64;
  std::int64_t size = 0;
};

// Rotates the first R columns of each head in pairs: (a, b) -> (a cos - b sin, b cos + a sin).
//
// Row i of the call takes row `positions[i % positions.size]` of the tables or, with no positions,
// row `i % P`. That size, or P, must divide the call's rows. A position outside the tables gives
// NaN in the row's rotated columns.
struct Rope {
  ConstMatrix cos = {};  // [P, R / 2], with a column stride of 1 and any dtype.
  ConstMatrix sin = {};  // Has the shape and the dtype of `cos`.
  std::optional<Positions> positions = {};
  bool is_interleaved = false;  // Pair j is columns 2j and 2j + 1. If not, it is j and j + R / 2.
};

// head -> rope(norm(head)). Either may be left out, and going backward both.
//
// Take the products of a call's linears as lying side by side. They begin with the query heads, and
// the key heads follow. The remaining columns, which are the values, stay as they are. Neither the
// queries nor the keys may span two linears, and one of the two may have no heads.
struct HeadTransform {
  std::int64_t head_size = 0;  // Even, and at most kMaxHeadSize.
  std::int64_t query_heads = 0;
  std::int64_t key_heads = 0;
  std::optional<HeadNorm> norm = {};
  std::optional<Rope> rope = {};
};

// What the backward pass needs of a HeadNorm. H is the query heads and the key heads together.
template <class View>
struct BasicHeadSaves {
  View normalized = {};  // [M, H * head_size], in the products' dtype: the heads before the affine.
  View rstd = {};        // [M, H], in fp32.
};

using HeadSaves = BasicHeadSaves<Matrix>;
using ConstHeadSaves = BasicHeadSaves<ConstMatrix>;

// The gradients of the queries, of the keys or of the values. With no heads, it is ignored.
struct HeadGradient {
  // [B, T, heads, head_size], where B * T is M. Strides may be zero.
  ConstHeads grad_output = {};
  // Receives [M, heads * head_size]. For a joined weight, it is some columns of a wider matrix.
  Matrix grad_product = {};
};

// Each receives [head_size], in any dtype.
struct HeadAffineGradients {
  std::optional<Vector> weight = {};
  std::optional<Vector> bias = {};
};

// Takes gradients back through a HeadTransform. They all share a dtype, bf16 or fp16. Outputs
// overlap nothing, and sums have the same bits on every run.
struct HeadsBackwardArguments {
  HeadTransform heads = {};                  // The biases of its norm are not read.
  std::optional<ConstHeadSaves> saves = {};  // Present exactly if there is a norm.
  HeadGradient query = {};
  HeadGradient key = {};
  HeadGradient value = {};  // It is only copied, and summed for `grad_bias`.
  HeadAffineGradients grad_query_affine = {};
  HeadAffineGradients grad_key_affine = {};
  // Receives the sums down the columns of the three `grad_product`, side by side, in any dtype.
  std::optional<Vector> grad_bias = {};
};

// Finds the workspace that heads_backward needs. Reads no tensor.
Status plan_heads_backward(const HeadsBackwardArguments& arguments, Plan& plan,
                           Stream stream = nullptr);

// Enqueues one pass over the gradients on `stream`, and then small kernels that finish any sums.
Status heads_backward(const HeadsBackwardArguments& arguments, Workspace workspace, Stream stream);

}  // namespace freenorm
