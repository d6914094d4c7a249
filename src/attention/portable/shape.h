// How the portable attention kernels divide their work and their shared memory.
//
// All have one form. A CTA owns some rows of one side, and the rows of the other side go by
// in steps. Each result has one owner, so no CTA waits for another, and every sum has a fixed
// order.
//
//   Pass             Owns         Sweeps       Results
//   kForward         n            k and v      The attention
//   kBlock           q            k and v      The same, between the norms
//   kDecode          Few of n     k and v      The attention. See decode.cu for how it differs.
//   kQueryGradients  n, grad_z    k and v      grad_n
//   kKeyGradients    k and v      n, grad_z    grad_k and grad_v
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/long_keys/shape.h"

namespace freenorm::detail {

enum class PortablePass : std::uint8_t {
  kForward,
  kBlock,
  kDecode,
  kQueryGradients,
  kKeyGradients
};

// A narrower head runs on the next of these, with zeros for its other columns.
inline constexpr std::array kPortableHeadSizes{64, 128, 256};
inline constexpr int kLargestHead = kPortableHeadSizes.back();

inline constexpr int kPortableWarps = 4;
inline constexpr int kPortableThreads = kPortableWarps * kWarpSize;
inline constexpr int kPortableStages = 2;
inline constexpr int kMostHeadsPerCta = 64;
inline constexpr int kMostDecodeQueries = kWarpRows;

// Up to half of a thread's registers accumulate results, and up to a quarter hold a step's scores.
struct PortableShape {
  PortablePass pass;
  int size;  // One of kPortableHeadSizes.

  static constexpr PortableShape of(PortablePass pass, std::int64_t head_size) {
    return {pass, *std::ranges::lower_bound(kPortableHeadSizes, head_size)};
  }

  [[nodiscard]] constexpr bool decodes() const { return pass == PortablePass::kDecode; }
  [[nodiscard]] constexpr bool has_norms() const { return pass == PortablePass::kBlock; }
  [[nodiscard]] constexpr bool is_forward() const {
    return pass == PortablePass::kForward || has_norms();
  }
  [[nodiscard]] constexpr int own_operands() const { return is_forward() ? 1 : 2; }

  // A sheet is 16 rows. With two, a warp does twice the work for each read of the other side. The
  // norms mostly wait for memory, and gain more from the third CTA that one sheet leaves room for.
  [[nodiscard]] constexpr int warp_sheets() const {
    return size * own_operands() <= 128 && !has_norms() ? 2 : 1;
  }
  [[nodiscard]] constexpr int rows() const {
    return decodes() ? kMostDecodeQueries : kPortableWarps * warp_sheets() * kWarpRows;
  }
  [[nodiscard]] constexpr int ctas_per_work_tile() const {
    return decodes() ? 1 : kWorkTileRows / rows();
  }

  // The rows of the other side that go by at once.
  [[nodiscard]] constexpr int step() const { return std::min(4096 / size, 64 / own_operands()); }

  // The widest heads take a launch for each gradient of the keys.
  [[nodiscard]] constexpr int results() const {
    return pass == PortablePass::kKeyGradients && size < kLargestHead ? 2 : 1;
  }

  // With few accumulators, the registers hold a third CTA, whose warps hide the others' waits.
  [[nodiscard]] constexpr int ctas_per_sm() const {
    return warp_sheets() * (results() * size + own_operands() * step()) <= 192 ? 3 : 2;
  }

  // Shared memory has the CTA's own rows, the stages, and then any floats.
  [[nodiscard]] constexpr int row_bytes() const { return size * kOperandBytes; }
  [[nodiscard]] constexpr int own_bytes() const { return own_operands() * rows() * row_bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const { return 2 * step() * row_bytes(); }

  // A post-norm needs a float for each row of each head.
  [[nodiscard]] constexpr int shared_bytes(int heads_per_cta) const {
    const int terms = pass == PortablePass::kKeyGradients ? kPortableStages * 2 * step() : 0;
    const int floats = has_norms() ? heads_per_cta * rows() : terms;
    return own_bytes() + kPortableStages * stage_bytes() + floats * int{sizeof(float)};
  }
};

}  // namespace freenorm::detail
