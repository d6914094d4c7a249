// How a row loop takes its rows back through one norm.
#pragma once

#include <cstdint>

#include "norm/row_gradient.h"

namespace freenorm::detail {

// Where the CTAs across a row cannot share their sums, one launch measures each segment, and the
// next applies the sums of them all.
enum class RowPass : std::uint8_t { kBoth, kMeasure, kApply };

struct RowBackwardParams {
  RowPass pass = RowPass::kBoth;
  bool corrects_rounding = false;  // Makes up for rounded normalized rows. See SegmentSums.
  bool subtracts_mean = false;
  float eps = 0;
  float count = 0;  // The columns of a row.
  // Room for the sums of each segment of each row, unless the pass is kBoth.
  SegmentSums* segment_sums = nullptr;
};

}  // namespace freenorm::detail
