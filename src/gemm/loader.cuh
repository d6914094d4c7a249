// The producer: fills the ring with blocks of x and of the weights.
//
// One thread has one block's MMAs in which to issue a block, at about five cycles an instruction.
// So all that depends on the cluster is settled once, and an operand is one copy where it can be.
#pragma once

#include "gemm/gemm_params.h"
#include "hopper/stage_ring.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

// A stage holds the boxes of x, then those of the weights.
template <TileShape kTile>
using TileRing = StageRing<kTile.stages(), kTile.stage_bytes()>;

// This CTA's part in loading an operand.
class OperandShare {
 public:
  FREENORM_DEVICE OperandShare(const OperandParams& params, int rank, int cluster_size)
      : map_(params.map),
        takes_part_(rank < params.loaders),
        first_line_(params.is_shared ? rank * params.lines : 0),
        receivers_(params.is_shared ? (1U << cluster_size) - 1 : 0) {}

  FREENORM_DEVICE void load(Corner corner, std::byte* destination, Barrier& landed) const {
    corner.row += first_line_;
    destination += first_line_ * kLineBytes;
    if (receivers_ == 0) {
      load_box(map_, corner, destination, landed);
    } else if (takes_part_) {
      multicast_box(map_, corner, destination, landed, receivers_);
    }
  }

 private:
  const CUtensorMap& map_;
  bool takes_part_;
  int first_line_;
  std::uint16_t receivers_;  // None unless the operand is shared.
};

template <TileShape kTile>
class Loader {
 public:
  // `shares_ring` says that the epilogue passes stages of its own through the ring.
  FREENORM_DEVICE Loader(const GemmParams& params, TileRing<kTile>& ring, bool shares_ring)
      : params_(params),
        ring_(ring),
        x_(params.x, cute::block_rank_in_cluster(), params.schedule.cluster_size),
        weights_(params.weight, cute::block_rank_in_cluster(), params.schedule.cluster_size),
        weights_stay_(!shares_ring && kTile.stages() % params.blocks == 0) {}

  // Loads the blocks from `first` to before `end` of the CTA's `index`th tile.
  FREENORM_DEVICE void load(int index, Corner tile, int first, int end) const {
    const auto load_blocks = [&](int bytes, auto load_weights) {
#pragma unroll 1
      for (int depth = first * kBlockDepth; depth < end * kBlockDepth; depth += kBlockDepth) {
        const Stage stage = ring_.acquire(bytes);
        x_.load({tile.row, depth}, stage.data, *stage.full);
        load_weights(depth, stage.data + kXBytes, *stage.full);
      }
    };
    if (weights_stay_ && index * params_.blocks >= kTile.stages()) {
      load_blocks(kXBytes, [](int, std::byte*, Barrier&) {});
    } else if (params_.weight_transposed) {
      load_blocks(kTile.stage_bytes(), [&](int depth, std::byte* boxes, Barrier& full) {
#pragma unroll
        for (int box = 0; box < kTile.weight_boxes(); ++box) {
          weights_.load({depth, tile.column + box * kBoxEdge}, boxes + box * kBoxBytes, full);
        }
      });
    } else {
      load_blocks(kTile.stage_bytes(), [&](int depth, std::byte* boxes, Barrier& full) {
        weights_.load({tile.column, depth}, boxes, full);
      });
    }
  }

 private:
  static constexpr int kXBytes = kTile.x_boxes() * kBoxBytes;

  const GemmParams& params_;
  TileRing<kTile>& ring_;
  OperandShare x_;
  OperandShare weights_;
  // When a lap of the ring is a whole number of tiles, a stage always meets the same block of the
  // CTA's one column of weights, so one lap loads them for good.
  bool weights_stay_;
};

}  // namespace freenorm::detail
