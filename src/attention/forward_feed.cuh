// Brings the forward kernel's warpgroups their tiles of q, and the K and V that each tile needs.
//
// Tiles go to the warpgroups in turn, whatever sequences they are from. A warpgroup has one stage,
// which it empties into registers at once, so its next tile loads while it works. K and V share a
// ring that holds two sequences. A ticket tells the warpgroup what it got.
#pragma once

#include "attention/attention_params.h"
#include "hopper/stage_ring.cuh"
#include "hopper/tma.cuh"

namespace freenorm::detail {

inline constexpr int kKeyStages = 4;

struct alignas(16) Ticket {
  int sequence;
  int row;
  int rows;  // Left in the piece, so there may be more than a tile's. Zero after the last tile.
  int key_stage;  // The position of its K in their ring. V comes next.

  // It is this warpgroup's last tile with them.
  [[nodiscard]] FREENORM_DEVICE bool releases_keys() const {
    return rows <= kAttentionGroups * kTileRows;
  }
};

struct ForwardStages {
  std::byte queries[kAttentionGroups][kTileBytes];
  std::byte keys[kKeyStages][kKeysBytes];
};

struct ForwardSignals {
  Ticket tickets[kAttentionGroups];  // Each is guarded as its stage is.
  RingBarriers<kAttentionGroups> queries;
  // The producer releases a stage in the name of the warpgroups that get no tile for it. It has
  // acquired the stage before any ticket names it, so none can wait a lap too early.
  RingBarriers<kKeyStages> keys;

  FREENORM_DEVICE void initialize() {
    queries.initialize(kWarpsPerGroup, 1);
    keys.initialize(kAttentionWarps, 1);
  }
};

struct ForwardRings {
  StageRing queries;
  StageRing keys;

  FREENORM_DEVICE ForwardRings(ForwardStages& stages, ForwardSignals& signals)
      : queries({stages.queries, kAttentionGroups, kTileBytes}, signals.queries,
                Sharers::only_this_cta()),
        keys({stages.keys, kKeyStages, kKeysBytes}, signals.keys, Sharers::only_this_cta()) {}
};

// For a whole warp, of which one lane does the loading.
class ForwardProducer {
 public:
  FREENORM_DEVICE ForwardProducer(const AttentionParams& params, ForwardStages& stages,
                                  ForwardSignals& signals, int head)
      : params_(params), tickets_(signals.tickets), rings_(stages, signals), head_(head) {}

  FREENORM_DEVICE void run(const Share& share) {
    params_.schedule.for_each_piece(share, [&](Piece piece) {
      load_keys(params_.k, piece, 1, kKeyBoxes);
      const int key_stage = rings_.keys.position();
      load_keys(params_.v, piece, kHeadBoxes, 1);
#pragma unroll 1
      for (int row = piece.begin; row < piece.end; row += kTileRows) {
        load_tile({piece.sequence, row, piece.end - row, key_stage});
      }
    });
#pragma unroll 1
    for (int group = 0; group < kAttentionGroups; ++group) {
      rings_.queries.produce(0, [&](Stage) { tickets_[rings_.queries.latest()] = {}; });
    }
  }

 private:
  // The pitches, in boxes, are such that those of one depth of the product are adjacent.
  FREENORM_DEVICE void load_keys(const CUtensorMap& map, Piece piece, int key_pitch,
                                 int column_pitch) {
    rings_.keys.produce(kKeysBytes, [&](Stage stage) {
#pragma unroll
      for (int key = 0; key < kKeyBoxes; ++key) {
#pragma unroll
        for (int column = 0; column < kHeadBoxes; ++column) {
          load_head_box(map, {piece.sequence, head_, key * kBoxEdge, column * kBoxEdge},
                        stage.data + (key * key_pitch + column * column_pitch) * kBoxBytes,
                        *stage.full);
        }
      }
      rings_.keys.release_for((kAttentionGroups - piece.tiles()) * kWarpsPerGroup);
    });
  }

  FREENORM_DEVICE void load_tile(Ticket ticket) {
    const int entry = params_.schedule.sequences.batch_entry(ticket.sequence);
    rings_.queries.produce(kTileBytes, [&](Stage stage) {
#pragma unroll
      for (int box = 0; box < kHeadBoxes; ++box) {
        load_head_box(params_.q, {entry, head_, ticket.row, box * kBoxEdge},
                      stage.data + box * kBoxBytes, *stage.full);
      }
      tickets_[rings_.queries.latest()] = ticket;
    });
  }

  const AttentionParams& params_;
  Ticket* tickets_;
  ForwardRings rings_;
  int head_;
};

}  // namespace freenorm::detail
