// Finds the formula for the input gradient of one row of a row loop.
#pragma once

#include "streaming/row_backward.h"
#include "streaming/row_group.cuh"
#include "streaming/row_loop.cuh"

namespace freenorm::detail {

template <Access kAccess>
class RowBackward {
  using Segment = typename RowLoop<kAccess>::Segment;

 public:
  FREENORM_DEVICE RowBackward(const RowBackwardParams& params, int row, bool exists)
      : params_(params), row_(row), exists_(exists) {}

  // All the CTA's threads call this. It calls `use(formula)`, unless the pass only measures.
  // `gradient` is that of the normalized row, and is zero past the row's end.
  template <class AnyRowGroup, class Use>
  FREENORM_DEVICE void find_formula(AnyRowGroup& row_group, Segment& gradient,
                                    const Segment& normalized, float rstd, Use use) const {
    const SegmentSums sums = row_sums(row_group, gradient, normalized);
    if (params_.pass != RowPass::kMeasure) {
      use(formula(sums, rstd));
    } else if (threadIdx.x == 0 && exists_) {
      segment_sums()[blockIdx.x] = sums;
    }
  }

 private:
  template <class AnyRowGroup>
  FREENORM_DEVICE SegmentSums row_sums(AnyRowGroup& row_group, Segment& gradient,
                                       const Segment& normalized) const {
    const auto sync = [] { RowLoop<kAccess>::sync_row_group(); };
    if (!params_.corrects_rounding) {  // Only two of the four sums are needed.
      const GradientSums own = own_sums(gradient, normalized).gradient;
      const auto sums = row_group.sums(Floats<2>{own.values, own.products}, sync);
      return {{sums[0], sums[1]}};
    }
    const SegmentSums own = own_sums(gradient, normalized);
    const auto sums = row_group.sums(Floats<4>{own.gradient.values, own.gradient.products,
                                               own.normalized.values, own.normalized.squares},
                                     sync);
    return {{sums[0], sums[1]}, {sums[2], sums[3]}};
  }

  FREENORM_DEVICE SegmentSums own_sums(Segment& gradient, const Segment& normalized) const {
    SegmentSums own{};
    if (params_.pass != RowPass::kApply) {
      gradient.zip([&](float g, float n) { own.add(g, n); }, normalized);
    } else if (exists_) {
#pragma unroll 1
      for (unsigned segment = threadIdx.x; segment < gridDim.x; segment += blockDim.x) {
        own = merge(own, segment_sums()[segment]);
      }
    }
    return own;
  }

  [[nodiscard]] FREENORM_DEVICE InputGradient formula(SegmentSums sums, float rstd) const {
    if (!params_.subtracts_mean) {
      sums.gradient.values = sums.normalized.values = 0;
    }
    return input_gradient(params_.corrects_rounding
                              ? sums.corrected(params_.count, rstd, params_.eps)
                              : sums.gradient,
                          params_.count, rstd);
  }

  [[nodiscard]] FREENORM_DEVICE SegmentSums* segment_sums() const {
    return params_.segment_sums + std::int64_t{row_} * gridDim.x;
  }

  const RowBackwardParams& params_;
  int row_;
  bool exists_;
};

}  // namespace freenorm::detail
