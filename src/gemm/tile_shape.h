// The output tiles that kernels are compiled for.
#pragma once

#include <array>

#include "hopper/geometry.h"

namespace freenorm::detail {

// Shared memory for the barriers and the epilogue, besides a panel for each warp. The pipeline has
// the rest.
inline constexpr int kEpilogueBytes = 8 * 1024;

// A tile is made of row blocks: the 64 rows that one wgmma multiplies. On the interleaved schedule,
// each consumer warpgroup has one row block of every tile. On the ping-pong schedule, each of two
// has every other tile to itself.
struct TileShape {
  int rows;
  int columns;
  bool is_ping_pong = false;

  [[nodiscard]] constexpr int x_boxes() const { return rows / kBoxRows; }
  [[nodiscard]] constexpr int weight_boxes() const { return columns / kBoxRows; }
  // The panels in each warp's rows.
  [[nodiscard]] constexpr int panels() const { return columns / kPanelColumns; }
  [[nodiscard]] constexpr int stage_bytes() const {
    return (x_boxes() + weight_boxes()) * kBoxBytes;
  }
  [[nodiscard]] constexpr int stages() const {
    return (kMaxSharedBytes - kEpilogueBytes - consumer_warps() * kPanelBytes) / stage_bytes();
  }
  [[nodiscard]] constexpr int own_row_blocks() const { return is_ping_pong ? x_boxes() : 1; }
  [[nodiscard]] constexpr int consumer_warpgroups() const { return is_ping_pong ? 2 : x_boxes(); }
  [[nodiscard]] constexpr int consumer_warps() const {
    return consumer_warpgroups() * kWarpsPerGroup;
  }
  // The consumer warps that work on any one tile.
  [[nodiscard]] constexpr int sharing_warps() const {
    return is_ping_pong ? kWarpsPerGroup : consumer_warps();
  }
  [[nodiscard]] constexpr int consumer_threads() const { return consumer_warps() * kWarpSize; }
  [[nodiscard]] constexpr int threads() const { return consumer_threads() + kWarpGroupSize; }

  bool operator==(const TileShape&) const = default;
};

// Whether the norm's backward pass can keep the normalized rows in registers. With them, it has an
// accumulator and two packed tiles, which together take a register for each column.
constexpr bool keeps_rows_in_registers(TileShape tile) { return tile.columns <= 192; }

// Whether the norm's backward pass has shared memory for both a mailbox and the gain. The largest
// tile leaves room for only one of the two.
constexpr bool fits_mailbox_and_gain(TileShape tile) { return tile != TileShape{128, 256}; }

// The same for a block's mailbox and the affine of its branch's norm. A fifth stage takes the room.
constexpr bool fits_mailbox_and_branch_norm(TileShape tile) { return tile != TileShape{128, 192}; }

// Each tile shape costs one kernel per dtype and epilogue.
inline constexpr std::array<TileShape, 7> kTileShapes{{
    {128, 256},  // The most work per byte loaded.
    {128, 192},  // Widths such as 384 and 1152.
    {128, 128},  // Narrow rows, or too few tiles to fill the GPU.
    {256, 64},   // The narrowest rows, where only more warps can keep up with memory.
    {64, 256},   // The tiles of 64 rows are for problems with few rows.
    {64, 128},
    {64, 64},
}};

// A block's options are for training, which has many rows. No sample may be shorter than a tile.
// With 256 columns, the epilogue's code would overflow the instruction cache.
inline constexpr int kBlockTileRows = 128;
inline constexpr std::array<TileShape, 2> kBlockTileShapes{
    {{kBlockTileRows, 192}, {kBlockTileRows, 128}}};

// The largest tile that one warpgroup has the registers for.
inline constexpr std::array<TileShape, 1> kPingPongTileShapes{{{192, 128, true}}};

// The tiles for a norm of each head and RoPE. A tile must be at least as wide as a head.
inline constexpr std::array<TileShape, 2> kHeadTileShapes{{{192, 128, true}, {128, 256}}};

// Those of kTileShapes that can compute a gate: each half is whole boxes, and each warp has room
// for two panels.
inline constexpr std::array<TileShape, 4> kGateTileShapes{
    {{128, 256}, {128, 128}, {64, 256}, {64, 128}}};

constexpr bool can_gate(TileShape tile) { return tile.columns % (2 * kPanelColumns) == 0; }

}  // namespace freenorm::detail
