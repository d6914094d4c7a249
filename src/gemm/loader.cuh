// The producer: fills the pipeline with K-blocks of x and of the weights.
//
// One thread must issue a K-block's loads within the time of one K-block's MMAs, at about five
// cycles an instruction. So all that depends on the cluster is settled once, and an operand is one
// copy where it can be.
#pragma once

#include "gemm/gemm_params.h"
#include "hopper/pipeline.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// Where a tile lies, in elements, and how it follows from the CTA's earlier tiles.
struct alignas(16) TilePlace {
  int row;  // Negative if there is no such tile.
  int linear;
  int column;  // Counted within that linear's output.
  // These share a word. As bit fields, nvcc would split them into bytes.
  enum History : int { kHasNewRows = 1, kRepeat = 2 };
  int history;

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return row >= 0; }
  [[nodiscard]] FREENORM_DEVICE bool has_new_rows() const { return (history & kHasNewRows) != 0; }
  [[nodiscard]] FREENORM_DEVICE bool has_new_columns() const { return history < kRepeat; }
  // How many tiles right before this one had its columns, up to the number of stages.
  [[nodiscard]] FREENORM_DEVICE int repeats() const { return history / unsigned{kRepeat}; }
};

// This CTA's part in loading an operand.
class OperandShare {
 public:
  FREENORM_DEVICE OperandShare(const OperandSplit& split, int rank, int cluster_size)
      : takes_part_(rank < split.loaders),
        first_line_(split.is_shared ? rank * split.lines : 0),
        receivers_(split.is_shared ? (1U << cluster_size) - 1 : 0) {}

  FREENORM_DEVICE void load(const CUtensorMap& map, TileCoord coord, std::byte* destination,
                            Barrier& landed) const {
    coord.row += first_line_;
    destination += first_line_ * kLineBytes;
    if (receivers_ == 0) {
      tma_load(map, coord, destination, landed);
    } else if (takes_part_) {
      tma_load_multicast(map, coord, destination, landed, receivers_);
    }
  }

 private:
  bool takes_part_;
  int first_line_;
  std::uint16_t receivers_;  // Zero unless the operand is shared.
};

// A stage holds the boxes of x, then those of the weights.
template <TileShape kTile, class Epilogue>
class Loader {
 public:
  // `has_only_operands` says that the pipeline carries nothing else.
  FREENORM_DEVICE Loader(const GemmParams& params, Pipeline& pipeline, bool has_only_operands)
      : params_(params),
        pipeline_(pipeline),
        x_(params.x_split, cute::block_rank_in_cluster(), params.schedule.cluster_size),
        weights_(params.weight_split, cute::block_rank_in_cluster(), params.schedule.cluster_size),
        weights_stay_(has_only_operands && kTile.stages() % params.k_blocks == 0) {}

  [[nodiscard]] static FREENORM_DEVICE bool pairs_linears(const GemmParams& params) {
    return kMayPair && params.pairs_linears;
  }

  // Loads the K-blocks from `first` to before `end` of a tile.
  FREENORM_DEVICE void load(TilePlace tile, int first, int end) const {
    const bool has_weights = weights_stay_ && tile.repeats() * params_.k_blocks >= kTile.stages();
    if constexpr (Epilogue::kSumsLinears) {
#pragma unroll 1
      while (first < end) {
        const auto [linear, k_block] = params_.linears.locate(first);
        const int count = min(end, params_.linears.end_of(linear)) - first;
        load_run<1>(params_.x[linear], &params_.weights[linear], tile, k_block, k_block + count,
                    has_weights);
        first += count;
      }
    } else if (pairs_linears(params_)) {
      load_run<kMayPair ? 2 : 1>(params_.x[0], params_.weights, tile, first, end, has_weights);
    } else {
      load_run<1>(params_.x[0], &params_.weights[tile.linear], tile, first, end, has_weights);
    }
  }

 private:
  static constexpr int kXBytes = kTile.x_boxes() * kBoxBytes;
  static constexpr bool kMayPair = Epilogue::kMayPairLinears;

  // The `kWeights` share the tile's columns evenly.
  template <int kWeights>
  FREENORM_DEVICE void load_run(const CUtensorMap& x, const CUtensorMap* weights, TilePlace tile,
                                int first, int end, bool has_weights) const {
    constexpr int kBoxes = kTile.weight_boxes() / kWeights;  // The boxes of each weight.
    const auto load_k_blocks = [&](int bytes, auto load_weights) {
#pragma unroll 1
      for (int k = first * kBlockK; k < end * kBlockK; k += kBlockK) {
        const Stage stage = pipeline_.producer_acquire(bytes);
        x_.load(x, {tile.row, k}, stage.data, *stage.full);
        load_weights(k, stage.data + kXBytes, *stage.full);
      }
    };
    if (has_weights) {
      load_k_blocks(kXBytes, [](int, std::byte*, Barrier&) {});
    } else if (params_.weight_transposed) {
      load_k_blocks(kTile.stage_bytes(), [&](int k, std::byte* boxes, Barrier& full) {
#pragma unroll
        for (int box = 0; box < kTile.weight_boxes(); ++box) {
          weights_.load(weights[box / kBoxes], {k, tile.column + box % kBoxes * kBoxColumns},
                        boxes + box * kBoxBytes, full);
        }
      });
    } else {
      load_k_blocks(kTile.stage_bytes(), [&](int k, std::byte* boxes, Barrier& full) {
#pragma unroll
        for (int i = 0; i < kWeights; ++i) {
          weights_.load(weights[i], {tile.column, k}, boxes + i * kBoxes * kBoxBytes, full);
        }
      });
    }
  }

  const GemmParams& params_;
  Pipeline& pipeline_;
  OperandShare x_;
  OperandShare weights_;
  // Set when the pipeline's stages hold a whole number of tiles. A stage then always gets the same
  // K-block, so the weights need no load while the tiles keep to one column.
  bool weights_stay_;
};

}  // namespace freenorm::detail
