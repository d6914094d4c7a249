// Copies of one box by TMA, the Tensor Memory Accelerator, between global and shared memory. Loads
// fill what is out of range with zeros, and stores skip it.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "hopper/elect.cuh"
#include "hopper/wait.cuh"

namespace freenorm::detail {

// A box's first element. Columns are the contiguous dimension.
struct TileCoord {
  int row;
  int column;
};

// A box's first element in a tensor of [batch, tokens, heads, head size], whose boxes lie within
// one head.
struct HeadCoord {
  int entry;
  int head;
  int row;
  int column;
};

inline constexpr auto kNoCacheHint =
    static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

inline constexpr auto kEvictFirst =
    static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

FREENORM_DEVICE void tma_load(const CUtensorMap& map, TileCoord coord, void* destination,
                              Barrier& landed, std::uint64_t cache_hint = kNoCacheHint) {
  cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<std::uint64_t*>(&landed), cache_hint,
                               destination, coord.column, coord.row);
}

FREENORM_DEVICE void tma_load_head(const CUtensorMap& map, HeadCoord coord, void* destination,
                                   Barrier& landed) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&landed), kNoCacheHint,
                               destination, coord.column, coord.row, coord.head, coord.entry);
}

// Writes the box, and counts its bytes, at the same addresses in each CTA of the cluster whose bit
// is set in `receivers`.
FREENORM_DEVICE void tma_load_multicast(const CUtensorMap& map, TileCoord coord, void* destination,
                                        Barrier& landed, std::uint16_t receivers) {
  cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, reinterpret_cast<std::uint64_t*>(&landed), receivers,
                                         kNoCacheHint, destination, coord.column, coord.row);
}

FREENORM_DEVICE void tma_prefetch(const CUtensorMap& map, TileCoord coord) {
  cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&map, coord.column, coord.row);
}

FREENORM_DEVICE void tma_prefetch_head(const CUtensorMap& map, HeadCoord coord) {
  cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, coord.column, coord.row, coord.head, coord.entry);
}

FREENORM_DEVICE void tma_prefetch_interleaved(const CUtensorMap& map, HeadCoord coord) {
  cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map, coord.column, 0, coord.row, 0, coord.head);
}

// Call this only within issue_tma_stores.
FREENORM_DEVICE void tma_store(const CUtensorMap& map, TileCoord coord, const void* source) {
  cute::SM90_TMA_STORE_2D::copy(&map, source, coord.column, coord.row);
}

// Adds a box to one head of a matrix with an interleaved map, atomically for each element. Call
// this only within issue_tma_stores.
FREENORM_DEVICE void tma_reduce_add(const CUtensorMap& map, HeadCoord coord, const void* source) {
  cute::SM90_TMA_REDUCE_ADD_5D::copy(&map, source, coord.column, 0, coord.row, 0, coord.head);
}

// Called by a whole warp. Orders its reads and writes of shared memory before later TMA copies and
// wgmma. It takes about 150 cycles, so cover as much with one call as possible.
FREENORM_DEVICE void tma_store_fence() {
  cute::tma_store_fence();
  __syncwarp();
}

// Called by a whole warp. Has one lane call `issue`, and commits the stores as one group.
template <class Issue>
FREENORM_DEVICE void issue_tma_stores(Issue issue) {
  elect_one([&] {
    issue();
    cute::tma_store_arrive();
  });
}

// Called by a whole warp. Waits until the sources of all its stores may be overwritten.
FREENORM_DEVICE void tma_store_wait() {
  cute::tma_store_wait<0>();
  __syncwarp();
}

// Called by a whole warp. Waits until all its stores have been written to global memory.
FREENORM_DEVICE void tma_store_wait_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncwarp();
}

}  // namespace freenorm::detail
