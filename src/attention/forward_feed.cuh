// Brings the forward kernel's warpgroups their tiles of q, and the K and V that each tile needs.
//
// Tiles go to the warpgroups in turn, whatever sequences they are from, and a ticket says what each
// is. A warpgroup has one tile in its registers and the next in a stage, so one more stage is free
// to load. K and V share a ring that holds two sequences.
#pragma once

#include "attention/attention_params.h"
#include "hopper/dealt_ring.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

inline constexpr int kQueryStages = kAttentionGroups + 1;
inline constexpr int kKeyStages = 4;

struct alignas(16) Ticket {
  int sequence;
  int row;
  int rows;  // Left in the piece, so there may be more than a tile's. Zero after the last tile.
  std::uint32_t key_turn;  // That of its K. V comes next.

  // It is this warpgroup's last tile with them.
  [[nodiscard]] FREENORM_DEVICE bool releases_keys() const {
    return rows <= kAttentionGroups * kTileRows;
  }
};

struct ForwardStages {
  std::byte queries[kQueryStages][kTileBytes];
  std::byte keys[kKeyStages][kKeysBytes];
};

struct ForwardSignals {
  Ticket tickets[kQueryStages];  // Each is guarded as its stage is.
  DealtRing<kQueryStages, kAttentionGroups> queries;
  DealtRing<kKeyStages, 2 * kAttentionGroups> keys;

  FREENORM_DEVICE void initialize() {
    queries.initialize(kWarpsPerGroup);
    keys.initialize(kAttentionWarps);
  }
};

// Each of its two jobs takes a whole warp. One warp could not do both: a warpgroup waits for its
// next tile while it holds keys whose stages that tile's may need.
class ForwardProducer {
 public:
  FREENORM_DEVICE ForwardProducer(const AttentionParams& params, ForwardStages& stages,
                                  ForwardSignals& signals, int head)
      : params_(params), stages_(stages), signals_(signals), head_(head) {}

  FREENORM_DEVICE void load_queries(const Share& share) {
    std::uint32_t key_turn = 0;
    params_.schedule.for_each_piece(share, [&](Piece piece) {
#pragma unroll 1
      for (int row = piece.begin; row < piece.end; row += kTileRows) {
        load_tile({piece.sequence, row, piece.end - row, key_turn});
      }
      key_turn += 2;
    });
#pragma unroll 1
    for (int group = 0; group < kAttentionGroups; ++group, ++turn_) {
      signals_.queries.produce(turn_, 0, [&](Barrier&) { ticket() = {}; });
    }
  }

  FREENORM_DEVICE void load_keys(const Share& share) {
    params_.schedule.for_each_piece(share, [&](Piece piece) {
      load_matrix(params_.k, piece, 1, kKeyBoxes);
      load_matrix(params_.v, piece, kHeadBoxes, 1);
    });
  }

 private:
  [[nodiscard]] FREENORM_DEVICE Ticket& ticket() const {
    return signals_.tickets[signals_.queries.stage_of(turn_)];
  }

  // The pitches, in boxes, are such that those of one depth of the product are adjacent.
  FREENORM_DEVICE void load_matrix(const CUtensorMap& map, Piece piece, int key_pitch,
                                   int column_pitch) {
    std::byte* stage = stages_.keys[signals_.keys.stage_of(turn_)];
    signals_.keys.produce(turn_, kKeysBytes, [&](Barrier& full) {
#pragma unroll
      for (int key = 0; key < kKeyBoxes; ++key) {
#pragma unroll
        for (int column = 0; column < kHeadBoxes; ++column) {
          load_head_box(map, {piece.sequence, head_, key * kBoxEdge, column * kBoxEdge},
                        stage + (key * key_pitch + column * column_pitch) * kBoxBytes, full);
        }
      }
      signals_.keys.release_for((kAttentionGroups - piece.tiles()) * kWarpsPerGroup, turn_);
    });
    ++turn_;
  }

  FREENORM_DEVICE void load_tile(Ticket tile) {
    const int entry = params_.schedule.sequences.batch_entry(tile.sequence);
    std::byte* stage = stages_.queries[signals_.queries.stage_of(turn_)];
    signals_.queries.produce(turn_, kTileBytes, [&](Barrier& full) {
#pragma unroll
      for (int box = 0; box < kHeadBoxes; ++box) {
        load_head_box(params_.q, {entry, head_, tile.row, box * kBoxEdge}, stage + box * kBoxBytes,
                      full);
      }
      ticket() = tile;
    });
    ++turn_;
  }

  const AttentionParams& params_;
  ForwardStages& stages_;
  ForwardSignals& signals_;
  int head_;
  std::uint32_t turn_ = 0;
};

}  // namespace freenorm::detail
