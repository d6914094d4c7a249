// Normalizes boxes of x on their way from shared memory into the registers that wgmma reads.
#pragma once

#include "decode/decode_params.h"
#include "decode/slice.cuh"
#include "hopper/cluster.cuh"
#include "hopper/column_vector.cuh"
#include "hopper/panel.cuh"
#include "hopper/tma.cuh"
#include "norm/box_moments.cuh"
#include "norm/fragment_norm.cuh"
#include "norm/split_norm.h"

namespace freenorm::detail {

struct RowParts {
  // The alignment makes a Part one access across the cluster's slow network.
  struct alignas(16) Part : Moments {};

  // The first warpgroup needs no entry, since it does the merge.
  Moments of_warpgroup[DecodeShape::kWarpGroups - 1][DecodeShape::kMaxRows];
  Part of_cta[DecodeShape::kMaxRows];
  // The first warpgroup's warps of every CTA arrive; consumers wait. Used once, and guards
  // `of_cta`. It is driven by PTX, since Barrier's own operations have only a CTA's scope.
  Barrier published;

  // Called by a whole warp. Makes the warp's writes visible to the waiting consumers of the first
  // `ctas` ranks.
  FREENORM_DEVICE void publish(int ctas) {
    __syncwarp();
    release_to_cluster();
    if (lane_index() < ctas) {
      arrive_relaxed(in_rank(word(), lane_index()));
    }
  }

  FREENORM_DEVICE void wait_until_published() {
    spin_until("the slices' statistics", [&] { return has_completed_relaxed(word(), 0); });
    acquire_from_cluster();
  }

 private:
  FREENORM_DEVICE std::uint64_t* word() { return reinterpret_cast<std::uint64_t*>(&published); }
};

// Every consumer warp calls each member.
template <class Element>
class RegisterNorm {
 public:
  FREENORM_DEVICE RegisterNorm(const DecodeParams& params, const Slice& slice, RowParts& parts,
                               std::byte* affine, int warp)
      : params_(params),
        slice_(slice),
        parts_(parts),
        affine_(reinterpret_cast<Affine*>(affine)),
        warp_(warp),
        row_warp_(row_warp_of(warp)),
        has_rows_(row_warp_ * kWarpRows < params.shape.rows) {}

  // Loads the gain and the bias. The consumers must sync before they use them. Past the end of a
  // row both are zero, so the normalized x is zero there too.
  FREENORM_DEVICE void load_affine() const {
    if (params_.shape.norm == DecodeNorm::kNone) {
      return;
    }
    const NormParams& norm = params_.norm;
#pragma unroll 1
    for (int run = warp_; run * kRunKBlocks < slice_.k_blocks; run += DecodeShape::kConsumerWarps) {
      const int column = slice_.column_of(run * kRunKBlocks);
      affine_[run].gain.load(norm.weight, column, norm.gain_offset, params_.k);
      if (params_.shape.measures_first()) {
        affine_[run].bias.load(norm.bias, column);
      }
    }
  }

  // Publishes the moments of the CTA's slice. Each warpgroup measures its own boxes, each of which
  // `use_box(function)` passes on.
  template <class UseBox>
  FREENORM_DEVICE void measure(UseBox use_box) const {
    BoxMoments<Element> seen(row_warp_, params_.norm.subtracts_mean);
    int columns = 0;
    slice_.for_each_k_block([&](int k_block) {
      const int columns_left = params_.k - slice_.column_of(k_block);
      columns += min(columns_left, kBlockK);
      use_box([&](const std::byte* box) {
        if (has_rows_) {
          seen.add(box, columns_left, slice_.is_first(k_block), [](int) {});
        }
      });
    });
    const Moments own = seen.moments(columns);
    const bool writes = quad_lane() < kHalves;
    if (writes && slice_.warpgroup > 0) {
      parts_.of_warpgroup[slice_.warpgroup - 1][own_row()] = own;
    }
    sync_consumers();  // Guards reading the warpgroups' parts and the affine.
    if (writes && slice_.warpgroup == 0) {
      Moments total = own;
      for (const auto& parts : parts_.of_warpgroup) {
        total = merge(total, parts[own_row()]);
      }
      parts_.of_cta[own_row()] = {total};
    }
    parts_.publish(slice_.warpgroup == 0 ? params_.shape.splits : 0);
  }

  // Merges the moments that `measure` published. All the cluster's warps merge in one order, and so
  // get the same bits.
  FREENORM_DEVICE void merge_slices() {
    parts_.wait_until_published();
    const int splits = has_rows_ ? params_.shape.splits : 0;
    Moments row;
#pragma unroll 2
    for (int rank = quad_lane() / kHalves; rank < splits; rank += kQuadSize / kHalves) {
      const RowParts::Part part = *in_rank(&parts_.of_cta[own_row()], rank);
      row = merge(row, part);
    }
    const auto other = [](float value) { return __shfl_xor_sync(kWholeWarp, value, kHalves); };
    row = merge(row, {other(row.count), other(row.mean), other(row.m2)});
    RowScaling own{row.mean, rstd(row, params_.norm.eps)};
    if (params_.splits_norm) {
      const SplitNorm parts = split_norm(row, params_.norm.eps);
      own = parts.coarse;
      rest_ = share_in_quad(parts.rest);
    }
    mean_ = share_in_quad(own.mean);
    rstd_ = share_in_quad(own.rstd);
  }

  // Normalizes one box of x into `operand`. If the rows have not been measured first, applies only
  // the gain. Leaves `operand` as it is if the warp has no rows.
  FREENORM_DEVICE void apply(std::byte* box, unsigned k_block, PackedPanel& operand) {
    if (!has_rows_) {
      return;
    }
    const Panel<Element> panel(box + row_warp_ * kPanelBytes);
    if (params_.shape.norm == DecodeNorm::kNone) {
      operand = panel.read_all();
      tma_store_fence();  // Nothing has used those reads yet, and TMA will refill the stage.
      return;
    }
    const Affine& affine = affine_[k_block / kRunKBlocks];
    const int first_group = k_block % kRunKBlocks * panel.kGroups;
    Accumulator<kBlockK> values;
    for_each_strip(values, [&](Strip& strip, int group) { strip = panel.read(group); });
    const auto scale = [&](Strip& strip, int group) {
      affine.gain.scale(strip, first_group + group);
    };
    if (params_.shape.measures_first()) {
      values.for_each([&](float2& pair, int, int half) {
        pair = {(pair.x - mean_.half[half]) * rstd_.half[half],
                (pair.y - mean_.half[half]) * rstd_.half[half]};
      });
      for_each_strip(values, [&](Strip& strip, int group) {
        scale(strip, group);
        affine.bias.add_to(strip, first_group + group);
      });
    } else {
      const PerRow<float> box_squares =
          lane_sums(values, [](float sum, float value) { return fmaf(value, value, sum); });
      squares_ = {squares_.half[0] + box_squares.half[0], squares_.half[1] + box_squares.half[1]};
      for_each_strip(values, scale);
    }
    operand = pack<Element>(values);
  }

  // The rows' sums of squares over the boxes that `apply` has seen, if the rows were not measured
  // first.
  [[nodiscard]] FREENORM_DEVICE PerRow<float> squares() const {
    return share_in_quad(own_row_sum(squares_));
  }

  // Does what `apply` left undone, given the `squares` of whole rows and the weights' `sums`.
  FREENORM_DEVICE void complete(Strip& product, int first_group, PerRow<float> squares,
                                const ColumnVector<DecodeShape::kMaxColumns>& sums) const {
    if (params_.splits_norm) {
      sums.apply(product, first_group, [&](float value, float sum, int half) {
        return fmaf(-rest_.half[half].mean, sum, value) * rest_.half[half].rstd;
      });
    } else if (params_.shape.norm == DecodeNorm::kScalesProduct) {
      product.for_each([&](float2& pair, int, int half) {
        const float factor =
            rstd({static_cast<float>(params_.k), 0, squares.half[half]}, params_.norm.eps);
        pair = {pair.x * factor, pair.y * factor};
      });
    }
  }

 private:
  static constexpr int kRunKBlocks = DecodeShape::kAffineKBlocks;

  struct Affine {
    ColumnVector<kRunKBlocks * kBlockK> gain;
    ColumnVector<kRunKBlocks * kBlockK> bias;
  };

  [[nodiscard]] FREENORM_DEVICE int own_row() const {
    return row_warp_ * kWarpRows + detail::own_row();
  }

  const DecodeParams& params_;
  const Slice& slice_;
  RowParts& parts_;
  Affine* affine_;
  int warp_;
  int row_warp_;
  bool has_rows_;
  PerRow<float> squares_{};
  PerRow<float> mean_{};
  PerRow<float> rstd_{};
  PerRow<RowScaling> rest_{};
};

}  // namespace freenorm::detail
