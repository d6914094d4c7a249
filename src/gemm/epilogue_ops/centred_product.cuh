// Multiplies a warp's rows of x by a few rows of a weight, normalizing them first.
//
// It is for the few rows that the lazy product cannot serve. One warp does it alone, straight from
// global memory, so it needs no barrier and no room in the pipeline.
#pragma once

#include "device/chunk.cuh"
#include "hopper/tma.cuh"
#include "norm/moments.h"
#include "warp/row_dots.cuh"

namespace freenorm::detail {

template <class Element, int kColumns>
class CentredProduct {
 public:
  FREENORM_DEVICE CentredProduct(const ConstMatrix& x, PerRow<RowScaling> rows)
      : x_(x), rows_(rows) {}

  // Called by a whole warp. `coord` is where the result lies in the output.
  FREENORM_DEVICE Accumulator<kColumns> operator()(const ConstMatrix& weight,
                                                   TileCoord coord) const {
    WarpProduct<Element> products[kGroups];
#pragma unroll 1
    for (int first = 0; first < x_.columns; first += kQuadSize * kChunkElements) {
      // A sum takes its terms in any order, so a lane has one chunk of K in both operands.
      const bool has_chunk = first + quad_lane() * kChunkElements < x_.columns;
      const int k = first + (has_chunk ? quad_lane() * kChunkElements : 0);
      const PerRow<Pairs> values{read(x_, coord.row + fragment_row(0), k),
                                 read(x_, coord.row + fragment_row(1), k)};
      Pairs weights[kGroups];
      read_columns(weight, coord.column + quad_index(), k, weights);
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += Strip::kGroups) {
        const auto [rounded, remainder] = normalized(values, pair, has_chunk);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          products[group].add(rounded, weights[group].at[pair], weights[group].at[pair + 1]);
          products[group].add(remainder, weights[group].at[pair], weights[group].at[pair + 1]);
        }
      }
    }
    Accumulator<kColumns> result;
    result.for_each([&](float2& pair, int group, int half) { pair = products[group].pairs[half]; });
    return result;
  }

 private:
  static constexpr int kGroups = Accumulator<kColumns>::kGroups;
  static constexpr int kPairs = kChunkElements / 2;

  struct alignas(16) Pairs {
    std::uint32_t at[kPairs];
  };

  // A normalized strip, as its rounded values and what the rounding left over. A row with a large
  // mean has few distinct values, so their rounding errors would add up.
  struct TwoTerms {
    PackedStrip rounded;
    PackedStrip remainder;
  };

  [[nodiscard]] FREENORM_DEVICE TwoTerms normalized(const PerRow<Pairs>& values, int first_pair,
                                                    bool has_chunk) const {
    TwoTerms terms;
    terms.rounded.for_each([&](std::uint32_t& rounded, int group, int half) {
      const float2 exact =
          map_floats(unpack<Element>(values.half[half].at[first_pair + group]), [&](float value) {
            return has_chunk ? (value - rows_.half[half].mean) * rows_.half[half].rstd : 0;
          });
      rounded = pack<Element>(exact);
      const float2 kept = unpack<Element>(rounded);
      terms.remainder.pairs[group][half] = pack<Element>({exact.x - kept.x, exact.y - kept.y});
    });
    return terms;
  }

  // The last row stands in for those past it, whose results are never stored.
  static FREENORM_DEVICE const std::uint16_t* row_of(const ConstMatrix& matrix, int row) {
    return static_cast<const std::uint16_t*>(matrix.data) +
           min(row, static_cast<int>(matrix.rows) - 1) * matrix.row_stride;
  }

  static FREENORM_DEVICE Pairs read(const ConstMatrix& matrix, int row, int k) {
    return *reinterpret_cast<const Pairs*>(row_of(matrix, row) + k);
  }

  // Reads a chunk of the weight for the lane's output column in each group.
  static FREENORM_DEVICE void read_columns(const ConstMatrix& weight, int first, int k,
                                           Pairs (&chunks)[kGroups]) {
    if (weight.column_stride == 1) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        chunks[group] = read(weight, first + group * kGroupColumns, k);
      }
      return;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const std::uint16_t* next =
          row_of(weight, first + group * kGroupColumns) + k * weight.column_stride;
#pragma unroll
      for (std::uint32_t& pair : chunks[group].at) {
        pair = next[0] | std::uint32_t{next[weight.column_stride]} << 16;
        next += 2 * weight.column_stride;
      }
    }
  }

  const ConstMatrix& x_;
  PerRow<RowScaling> rows_;
};

}  // namespace freenorm::detail
