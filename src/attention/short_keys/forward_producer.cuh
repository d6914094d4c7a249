// Brings the forward kernel's warpgroups their tiles of q, and the K and V that each tile needs.
//
// Tiles go to the warpgroups in turn, whatever sequences they are from, and a ticket says what each
// is. A warpgroup has one tile in its registers and the next in a stage, so one more stage is free
// to load. K and V share a ring that holds two sequences.
#pragma once

#include "attention/query_pipeline.cuh"
#include "attention/short_keys/params.h"

namespace freenorm::detail {

inline constexpr int kKeyStages = 4;

struct alignas(16) Ticket {
  int sequence;
  int row;
  int rows;  // Left in the piece, so there may be more than a tile's. Zero after the last tile.
  std::uint32_t kv_count;  // That of its K. V comes next.

  // It is this warpgroup's last tile with them.
  [[nodiscard]] FREENORM_DEVICE bool releases_keys() const {
    return rows <= kAttentionGroups * kTileRows;
  }
};

using Queries = QueryPipeline<kHeadSize, kAttentionGroups, kAttentionGroups + 1, Ticket>;

struct ForwardStages {
  Queries::Tiles queries;
  std::byte keys[kKeyStages][kKeysBytes];
};

struct ForwardPipelines {
  Queries queries;
  RoundRobinPipeline<kKeyStages, 2 * kAttentionGroups> keys;

  FREENORM_DEVICE void initialize() {
    queries.initialize();
    keys.initialize(kAttentionWarps);
  }
};

// Each of its two jobs takes a whole warp. One warp could not do both: a warpgroup waits for its
// next tile while it holds keys whose stages that tile's may need.
class ForwardProducer {
 public:
  FREENORM_DEVICE ForwardProducer(const ShortKeysParams& params, ForwardStages& stages,
                                  ForwardPipelines& pipelines, int head)
      : params_(params), stages_(stages), pipelines_(pipelines), head_(head) {}

  FREENORM_DEVICE void load_queries(const Share& share) {
    std::uint32_t kv_count = 0;
    params_.schedule.for_each_piece(share, [&](Piece piece) {
      const int entry = params_.schedule.sequences.batch_entry(piece.sequence);
#pragma unroll 1
      for (int row = piece.begin; row < piece.end; row += kTileRows) {
        pipelines_.queries.load(count_++, params_.q, {entry, head_, row, 0}, stages_.queries,
                                {piece.sequence, row, piece.end - row, kv_count});
      }
      kv_count += 2;
    });
    pipelines_.queries.close(count_);
  }

  FREENORM_DEVICE void load_keys(const Share& share) {
    params_.schedule.for_each_piece(share, [&](Piece piece) {
      load_matrix<Major::K>(params_.k, piece);
      load_matrix<Major::MN>(params_.v, piece);
    });
  }

 private:
  template <Major kMajor>
  FREENORM_DEVICE void load_matrix(const CUtensorMap& map, Piece piece) {
    std::byte* stage = stages_.keys[pipelines_.keys.stage_of(count_)];
    pipelines_.keys.produce(count_, kKeysBytes, [&](Barrier& full) {
      load_key_block<kHeadSize, kMajor>(map, {piece.sequence, head_, 0, 0}, stage, full);
      pipelines_.keys.release_for((kAttentionGroups - piece.tiles()) * kWarpsPerGroup, count_);
    });
    ++count_;
  }

  const ShortKeysParams& params_;
  ForwardStages& stages_;
  ForwardPipelines& pipelines_;
  int head_;
  std::uint32_t count_ = 0;
};

}  // namespace freenorm::detail
