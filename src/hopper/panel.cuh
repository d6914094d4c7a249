// Moves fragments between registers and a swizzled panel of shared memory: 16 rows of 128 bytes.
#pragma once

#include <cstddef>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "hopper/geometry.h"
#include "warp/fragment.cuh"

namespace freenorm::detail {

using PackedPanel = PackedFragment<kPanelColumns>;

// A whole warp calls each member. Reading a strip, a lane gets exactly the elements that it would
// write, so it may update them in place.
template <class Element>
class Panel {
  static_assert(kIs16BitFloat<Element> || std::is_same_v<Element, float>);

 public:
  static constexpr int kColumns = kLineBytes / sizeof(Element);
  static constexpr int kGroups = kColumns / kGroupColumns;

  FREENORM_DEVICE explicit Panel(std::byte* data) : data_(data) {}

  // The members that take a `first_group` move the strip that starts there. It must be even.
  [[nodiscard]] FREENORM_DEVICE Strip read(int first_group) const {
    Strip strip;
    if constexpr (kIsPacked) {
      strip = unpack<Element>(read_packed(first_group));
    } else {
      strip.for_each(
          [&](float2& pair, int group, int half) { pair = fp32_pair(first_group + group, half); });
    }
    return strip;
  }

  [[nodiscard]] FREENORM_DEVICE PackedStrip read_packed(int first_group) const {
    static_assert(kIsPacked);
    PackedStrip strip;
    auto& bits = strip.pairs;
    cute::SM75_U32x4_LDSM_N::copy(matrix_row(first_group), bits[0][0], bits[0][1], bits[1][0],
                                  bits[1][1]);
    return strip;
  }

  // Reads any one group of this panel, and the same group of the panel that is `distance` bytes on.
  [[nodiscard]] FREENORM_DEVICE GroupOfTwo read_with(int distance, int group, int lane) const {
    static_assert(kIsPacked);
    const std::byte* row = at(lane / kWarpRows * 8 + lane % 8, 0, group) + lane / 8 % 2 * distance;
    GroupOfTwo both;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), both.a.half[0],
                                  both.b.half[0], both.a.half[1], both.b.half[1]);
    return both;
  }

  FREENORM_DEVICE void add_to(Strip& strip, int first_group) const { strip += read(first_group); }

  FREENORM_DEVICE void write(Strip strip, int first_group) const {
    if constexpr (kIsPacked) {
      write(pack<Element>(strip), first_group);
    } else {
      strip.for_each(
          [&](float2 pair, int group, int half) { fp32_pair(first_group + group, half) = pair; });
    }
  }

  // Writes an fp32 strip so that rows 0 to 3 of each half take its even lines, and rows 4 to 7 its
  // odd lines. On adjacent lines, the rows of half a warp would share banks.
  FREENORM_DEVICE void write_interleaved(Strip strip, int first_group) const {
    static_assert(!kIsPacked);
    const int line = quad_index() % kInterleavedRows * 2 + quad_index() / kInterleavedRows;
    strip.for_each([&](float2 pair, int group, int half) {
      fp32_pair(first_group + group, half, line) = pair;
    });
  }

  FREENORM_DEVICE void write(PackedStrip strip, int first_group) const {
    static_assert(kIsPacked);
    const auto& bits = strip.pairs;
    cute::SM90_U32x4_STSM_N::copy(bits[0][0], bits[0][1], bits[1][0], bits[1][1],
                                  matrix_row(first_group));
  }

  [[nodiscard]] FREENORM_DEVICE PackedFragment<kColumns> read_all() const {
    return read_strips<kColumns>(*this);
  }

  FREENORM_DEVICE void write_all(const PackedFragment<kColumns>& values) const {
#pragma unroll
    for (int group = 0; group < kGroups; group += Strip::kGroups) {
      write(values.strip(group), group);
    }
  }

  // The sums down columns `2 * lane` and `2 * lane + 1`. The warp must have synced since it wrote
  // them.
  [[nodiscard]] FREENORM_DEVICE float2 column_sums(int lane) const {
    static_assert(kIsPacked);
    float2 sums{};
#pragma unroll
    for (int row = 0; row < kWarpRows; row += 4) {
      // Each of the four matrices is one row, and has its eight chunks for lines.
      const std::byte* chunk = at(row + lane / 8, lane % 8 * kGroupColumns, 0);
      std::uint32_t pairs[4];
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(chunk), pairs[0],
                                    pairs[1], pairs[2], pairs[3]);
#pragma unroll
      for (const std::uint32_t pair : pairs) {
        sums += unpack<Element>(pair);
      }
    }
    return sums;
  }

  // Reads any 16 bytes of any row of either half.
  [[nodiscard]] FREENORM_DEVICE uint4 chunk(int half, int row, int index) const {
    return *reinterpret_cast<const uint4*>(at(row, index * sizeof(uint4) / sizeof(Element), 0) +
                                           half * kSwizzleBytes);
  }

 private:
  static constexpr bool kIsPacked = sizeof(Element) == 2;

  // The 128-byte swizzle XORs the index of each 16-byte chunk with its row's index modulo 8. The
  // lane's own part of the address comes first, so that all accesses share it.
  [[nodiscard]] FREENORM_DEVICE std::byte* at(int row, int lane_column, int group) const {
    constexpr int kSize = sizeof(Element);
    const int lane_offset = row * kLineBytes + (lane_column * kSize ^ row % 8 * 16);
    return data_ + (lane_offset ^ group * kGroupColumns * kSize);
  }

  // ldmatrix and stmatrix move two groups as four 8 x 8 matrices. Each lane names one row of one.
  [[nodiscard]] FREENORM_DEVICE cute::uint128_t& matrix_row(int even_group) const {
    return *reinterpret_cast<cute::uint128_t*>(
        at(lane_index() % kWarpRows, lane_index() / kWarpRows * kGroupColumns, even_group));
  }

  [[nodiscard]] FREENORM_DEVICE float2& fp32_pair(int group, int half,
                                                  int line = quad_index()) const {
    return *reinterpret_cast<float2*>(at(line, fragment_column(0), group) + half * kSwizzleBytes);
  }

  std::byte* data_;
};

// A warp's rows of adjacent boxes of 16-bit values. A whole warp calls each member.
template <class Element>
class PanelRow {
 public:
  FREENORM_DEVICE explicit PanelRow(std::byte* first_panel) : first_(first_panel) {}

  [[nodiscard]] FREENORM_DEVICE PackedStrip read_packed(int first_group) const {
    constexpr int kGroups = Panel<Element>::kGroups;
    return Panel<Element>(first_ + first_group / kGroups * kBoxBytes)
        .read_packed(first_group % kGroups);
  }

  template <int kColumns>
  [[nodiscard]] FREENORM_DEVICE PackedFragment<kColumns> read_all() const {
    return read_strips<kColumns>(*this);
  }

  template <int kColumns>
  FREENORM_DEVICE void write_all(const PackedFragment<kColumns>& values) const {
#pragma unroll
    for (int box = 0; box < kColumns / kPanelColumns; ++box) {
      Panel<Element>(first_ + box * kBoxBytes).write_all(values.template part<kPanelColumns>(box));
    }
  }

 private:
  std::byte* first_;
};

}  // namespace freenorm::detail
