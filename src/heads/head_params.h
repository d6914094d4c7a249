// A HeadTransform, lowered for kernels.
#pragma once

#include <cmath>
#include <cstdint>

#include "device/portable.h"
#include "freenorm/heads.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// Indexes whatever has an entry for each kind of head. The first two are transformed.
enum HeadKind : std::uint8_t { kQuery, kKey, kValue };

inline constexpr int kTransformedKinds = 2;

// Which of a head's columns are rotated, and how they pair up.
struct HeadLayout {
  int size = 0;
  int rotary_size = 0;  // Zero if there is no RoPE.
  bool is_interleaved = false;

  bool operator==(const HeadLayout&) const = default;
};

// With no rotation either layout will do. A head of 72 columns has aligned chunks only in one.
inline HeadLayout layout_of(const HeadTransform& heads) {
  return {static_cast<int>(heads.head_size),
          heads.rope ? static_cast<int>(2 * heads.rope->cos.columns) : 0,
          heads.rope ? heads.rope->is_interleaved : heads.head_size % 16 != 0};
}

// Where a linear's heads lie. Its columns are queries up to the first end, and keys up to the
// second.
struct LinearHeads {
  int query_end;
  int key_end;
  int first_head;  // The heads of the linears before it.
};

FREENORM_HOST_DEVICE void rotate_pair(float& first, float& second, float cos, float sin) {
  const float turned = first * sin;
  first = fmaf(-second, sin, first * cos);
  second = fmaf(second, cos, turned);
}

struct RopeTables {
  ConstMatrix cos = {};
  ConstMatrix sin = {};
  Positions positions = {};  // Has size zero when absent.
  unsigned period = 1;       // The rows after which the angles repeat.
  unsigned first_row = 0;    // Where the kernel's rows begin in the whole call.

  // The row of the tables that a row takes, or -1 if its position is outside them.
  [[nodiscard]] FREENORM_HOST_DEVICE int row_for(unsigned row) const {
    const unsigned index = (first_row + row) % period;
    if (positions.size == 0) {
      return static_cast<int>(index);
    }
    const std::int64_t position = positions.type == IndexType::kInt64
                                      ? static_cast<const std::int64_t*>(positions.data)[index]
                                      : static_cast<const std::int32_t*>(positions.data)[index];
    return 0 <= position && position < cos.rows ? static_cast<int>(position) : -1;
  }
};

inline std::int64_t period_of(const Rope& rope) {
  return rope.positions ? rope.positions->size : rope.cos.rows;
}

struct HeadParams {
  HeadLayout layout;
  bool has_norm;
  NormParams norms[kTransformedKinds];  // They differ only in their affines.
  RopeTables tables;
};

// The kernel's rows begin at `first_row` of the call, which has some.
inline HeadParams lower(const HeadTransform& heads, std::int64_t first_row = 0) {
  const HeadNorm norm = heads.norm.value_or(HeadNorm{});
  const auto with = [&](const HeadAffine& affine) {
    return lower(Norm{norm.kind, affine.weight, affine.bias, norm.eps, norm.zero_centered});
  };
  HeadParams params{
      layout_of(heads), heads.norm.has_value(), {with(norm.query), with(norm.key)}, {}};
  if (const auto& rope = heads.rope) {
    params.tables = {rope->cos, rope->sin, rope->positions.value_or(Positions{}),
                     static_cast<unsigned>(period_of(*rope)), static_cast<unsigned>(first_row)};
  }
  return params;
}

}  // namespace freenorm::detail
