// One thread's share of a warp's 16 rows, in the layout that mma.sync and wgmma accumulate in.
#pragma once

#include "device/element.cuh"
#include "warp/thread.cuh"

namespace freenorm::detail {

// Each quad of four lanes owns two rows, eight apart: the halves 0 and 1. Columns come in groups of
// eight, and a lane owns one adjacent pair in each group.
inline constexpr int kQuadSize = 4;
inline constexpr int kHalves = 2;
inline constexpr int kGroupColumns = 8;

FREENORM_DEVICE int quad_index() { return lane_index() / kQuadSize; }
FREENORM_DEVICE int quad_lane() { return lane_index() % kQuadSize; }
FREENORM_DEVICE int fragment_row(int half) { return half * (kWarpRows / kHalves) + quad_index(); }
FREENORM_DEVICE int fragment_column(int group) { return group * kGroupColumns + 2 * quad_lane(); }

// Work that is done once per row goes to alternate lanes. The row that a lane does it for is the
// lane's "own" row.
FREENORM_DEVICE int own_row(int lane = lane_index()) {
  return lane % kHalves * (kWarpRows / kHalves) + lane / kQuadSize;
}

// One value for each of a quad's two rows.
template <class Value>
struct PerRow {
  Value half[kHalves];

  [[nodiscard]] FREENORM_DEVICE Value own() const {
    return quad_lane() % kHalves == 0 ? half[0] : half[1];
  }
};

// Index a fragment only with constants, or it leaves the registers.
template <class Pair, int kColumns>
struct Fragment {
  static constexpr int kGroups = kColumns / kGroupColumns;

  Pair pairs[kGroups][kHalves];

  // The strip made of the two groups from `first_group` on.
  [[nodiscard]] FREENORM_DEVICE Fragment<Pair, 2 * kGroupColumns> strip(int first_group) const {
    return {{{pairs[first_group][0], pairs[first_group][1]},
             {pairs[first_group + 1][0], pairs[first_group + 1][1]}}};
  }

  // Part `index` of the fragment, when it is divided into parts of kWidth columns.
  template <int kWidth>
  [[nodiscard]] FREENORM_DEVICE Fragment<Pair, kWidth> part(int index) const {
    Fragment<Pair, kWidth> part;
    part.for_each(
        [&](Pair& pair, int group, int half) { pair = pairs[index * part.kGroups + group][half]; });
    return part;
  }

  template <int kWidth>
  FREENORM_DEVICE void set_part(int index, Fragment<Pair, kWidth> part) {
    part.for_each(
        [&](Pair pair, int group, int half) { pairs[index * part.kGroups + group][half] = pair; });
  }

  FREENORM_DEVICE void set_strip(int first_group, Fragment<Pair, 2 * kGroupColumns> strip) {
    set_part(first_group / strip.kGroups, strip);
  }

  // Calls `function(pair, group, half)` for every pair.
  template <class Function>
  FREENORM_DEVICE void for_each(Function function) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        function(pairs[group][half], group, half);
      }
    }
  }
};

template <int kColumns>
using Accumulator = Fragment<float2, kColumns>;

// A strip is 16 rows by two groups of columns: what one ldmatrix or stmatrix moves.
using Strip = Accumulator<2 * kGroupColumns>;

FREENORM_DEVICE Strip operator*(Strip a, Strip b) {
  a.for_each([&](float2& pair, int group, int half) {
    pair = {pair.x * b.pairs[group][half].x, pair.y * b.pairs[group][half].y};
  });
  return a;
}

FREENORM_DEVICE void operator+=(Strip& a, Strip b) {
  a.for_each([&](float2& pair, int group, int half) { pair += b.pairs[group][half]; });
}

// Calls `function(strip, first_group)` for every strip.
template <int kColumns, class Function>
FREENORM_DEVICE void for_each_strip(Accumulator<kColumns>& tile, Function function) {
#pragma unroll
  for (int first = 0; first < tile.kGroups; first += Strip::kGroups) {
    Strip strip = tile.strip(first);
    function(strip, first);
    tile.set_strip(first, strip);
  }
}

// A packed fragment holds pairs of 16-bit values, and so takes half the registers.
template <int kColumns>
using PackedFragment = Fragment<std::uint32_t, kColumns>;

using PackedStrip = PackedFragment<2 * kGroupColumns>;

// Called by a whole warp. Reads the first `kColumns` of 16 rows in shared memory.
template <int kColumns, class Source>
FREENORM_DEVICE PackedFragment<kColumns> read_strips(const Source& source) {
  PackedFragment<kColumns> values;
#pragma unroll
  for (int group = 0; group < values.kGroups; group += Strip::kGroups) {
    values.set_strip(group, source.read_packed(group));
  }
  return values;
}

// The same group of columns in two matrices, packed.
struct GroupOfTwo {
  PerRow<std::uint32_t> a;
  PerRow<std::uint32_t> b;
};

template <class Element, int kColumns>
FREENORM_DEVICE PackedFragment<kColumns> pack(Accumulator<kColumns>& tile) {
  PackedFragment<kColumns> packed;
  tile.for_each(
      [&](float2 pair, int group, int half) { packed.pairs[group][half] = pack<Element>(pair); });
  return packed;
}

template <class Element, int kColumns>
FREENORM_DEVICE Accumulator<kColumns> unpack(PackedFragment<kColumns> packed) {
  Accumulator<kColumns> tile;
  tile.for_each([&](float2& pair, int group, int half) {
    pair = unpack<Element>(packed.pairs[group][half]);
  });
  return tile;
}

// Multiplies elementwise, and rounds.
template <class Element, int kColumns>
FREENORM_DEVICE PackedFragment<kColumns> multiply(PackedFragment<kColumns> a,
                                                  PackedFragment<kColumns> b) {
  a.for_each([&](std::uint32_t& pair, int group, int half) {
    pair = multiply_packed<Element>(pair, b.pairs[group][half]);
  });
  return a;
}

}  // namespace freenorm::detail
