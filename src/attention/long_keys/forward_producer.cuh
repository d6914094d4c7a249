// Brings the forward kernel's warpgroups their tiles of q, and the blocks of K and V that they see.
#pragma once

#include "attention/long_keys/tile_scheduler.cuh"
#include "attention/query_pipeline.cuh"

namespace freenorm::detail {

// The keys of a job.
struct KeyJob {
  int entry;
  int head;
  int first_row;  // Of the last block, which comes first.
  int blocks;

  [[nodiscard]] FREENORM_DEVICE bool exists() const { return blocks > 0; }
};

// A warpgroup's tile.
struct alignas(16) QueryTicket {
  Span queries;
  int head;
  int position;      // Of its first row.
  int key_position;  // Where the first of its blocks begins.
  int keys;          // In the sequence.
  int blocks;        // At least one, but zero after the last tile.
};

template <int kSize>
struct ForwardFeed {
  using Queries = QueryPipeline<kSize, kJobGroups, kJobGroups, QueryTicket>;
  static constexpr int kKeyStages = 128 * 1024 / HeadShape<kSize>::kBlockBytes;

  alignas(kSwizzleBytes) typename Queries::Tiles tiles;
  std::byte blocks[kKeyStages][HeadShape<kSize>::kBlockBytes];
  Queries queries;
  RoundRobinPipeline<kKeyStages, 1> keys;  // K and V alternate.
  WorkPipeline<KeyJob> key_jobs;

  FREENORM_DEVICE void initialize() {
    queries.initialize();
    keys.initialize(kJobWarps);
    key_jobs.stages.initialize(1);
  }

  // Each of these two takes a whole warp.
  FREENORM_DEVICE void load_queries(const LongKeysParams& params, Peers team) {
    // Claiming two jobs ahead hides the latency, but with long ones a team might finish late.
    constexpr int kMostBlocksToClaimEarly = 4;
    JobQueue queue(params, team);
    std::uint32_t count = 0;
    while (queue.claim()) {
      const Slot slot = params.jobs.at(queue.index());
      if (slot.has_job() && load_job(params, slot, team.rank, count++) > kMostBlocksToClaimEarly) {
        queries.stages.producer_acquire(count * kJobGroups);
      }
    }
    key_jobs.post(count, {});
    queries.close(count * kJobGroups);
  }

  FREENORM_DEVICE void load_keys(const LongKeysParams& params) {
    std::uint32_t count = 0;
    key_jobs.for_each([&](const KeyJob& job) {
#pragma unroll 1
      for (int block = 0; block < job.blocks; ++block) {
        const HeadCoord coord{job.entry, job.head, job.first_row - block * kBlockKeys, 0};
        load_block<Major::K>(params.k, coord, count++);
        load_block<Major::MN>(params.v, coord, count++);
      }
    });
  }

 private:
  // Returns its number of blocks. A sequence's last queries come first: under a causal mask, they
  // take the longest.
  FREENORM_DEVICE int load_job(const LongKeysParams& params, const Slot& slot, int rank_in_team,
                               std::uint32_t count) {
    const int head = slot.head + rank_in_team;
    const Span all = Span::of(params.keys, slot.sequence);
    Range seen = params.band.tiles_seen(slot.span.positions(slot.rank), all.length, kBlockKeys);
    if (seen.size() == 0) {  // A block of zeros spares the consumers a case.
      seen = {all.jobs(), all.jobs() + 1};
    }
    const int key_position = first_position(seen.begin, kBlockKeys);
    key_jobs.post(count,
                  {all.entry, head / params.shared_heads, all.length + key_position, seen.size()});
#pragma unroll 1
    for (int group = 0; group < kJobGroups; ++group) {
      const int position = first_position(slot.rank, kJobRows) + group * kTileRows;
      queries.load(count * kJobGroups + group, params.q,
                   {slot.span.entry, head, slot.span.length + position, 0}, tiles,
                   {slot.span, head, position, key_position, all.length, seen.size()});
    }
    return seen.size();
  }

  template <Major kMajor>
  FREENORM_DEVICE void load_block(const CUtensorMap& map, HeadCoord coord, std::uint32_t count) {
    keys.produce(count, HeadShape<kSize>::kBlockBytes, [&](Barrier& full) {
      load_key_block<kSize, kMajor>(map, coord, blocks[keys.stage_of(count)], full);
    });
  }
};

}  // namespace freenorm::detail
