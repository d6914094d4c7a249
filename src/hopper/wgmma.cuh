// Asynchronous multiplication of swizzled boxes on the tensor cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <tuple>
#include <utility>

#include "warp/fragment.cuh"

namespace freenorm::detail {

// Which dimension of an operand runs along a box's lines.
using Major = cute::SM90::GMMA::Major;

inline constexpr int kWgmmaK = 16;

// Tells the tensor cores where consecutive boxes start. Moving it on costs one 32-bit addition.
class BoxDescriptor {
 public:
  FREENORM_DEVICE explicit BoxDescriptor(const std::byte* boxes)
      : low_((cute::cast_smem_ptr_to_uint(boxes) & kAddressMask) / kUnit + kBoxPitch) {}

  FREENORM_DEVICE BoxDescriptor operator+(std::uint32_t bytes) const {
    BoxDescriptor moved = *this;
    moved.low_ += bytes / kUnit;
    return moved;
  }

  // The descriptor for wgmma number `mma` of a K-block, which starts at `kWgmmaK * mma` along K.
  template <Major kMajor>
  [[nodiscard]] FREENORM_DEVICE std::uint64_t at_mma(int mma) const {
    constexpr int kMmaBytes = kWgmmaK * (kMajor == Major::K ? kOperandBytes : kLineBytes);
    return kSwizzle128 | kPeriodPitch | (*this + mma * kMmaBytes).low_;
  }

 private:
  static constexpr std::uint32_t kUnit = 16;  // A descriptor counts in units of 16 bytes.
  static constexpr std::uint32_t kAddressMask = 0x3FFFF;
  static constexpr std::uint32_t kBoxPitch = kBoxBytes / kUnit << 16;  // Used only if MN-major.
  static constexpr std::uint64_t kPeriodPitch = std::uint64_t{kSwizzleBytes / kUnit} << 32;
  static constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;

  std::uint32_t low_;
};

template <class Element, int kColumns, Major kMajorB, Major kMajorA = Major::K>
class WgmmaInstruction {
  static_assert(kIs16BitFloat<Element> && sizeof(Element) == kOperandBytes);
  static_assert(kColumns == 64 || kColumns == 128 || kColumns == 192 || kColumns == 256,
                "No instruction is listed for this width.");

 public:
  // `a` is a box in shared memory, or a warp's rows of one in registers.
  template <class A>
  static FREENORM_DEVICE void issue(const A& a, BoxDescriptor b, int mma,
                                    Accumulator<kColumns>& tile, bool accumulate) {
    constexpr std::make_index_sequence<kColumns / 2> kRegisters;
    if constexpr (std::is_same_v<A, BoxDescriptor>) {
      call<FromShared>(tile, accumulate, kRegisters, a.template at_mma<kMajorA>(mma),
                       b.at_mma<kMajorB>(mma));
    } else {
      static_assert(kColumns == 64 || kColumns == 128,
                    "No instruction that reads registers is listed for this width.");
      const auto* strip = &a.pairs[mma * Strip::kGroups];
      call<FromRegisters>(tile, accumulate, kRegisters, strip[0][0], strip[0][1], strip[1][0],
                          strip[1][1], b.at_mma<kMajorB>(mma));
    }
  }

 private:
  static constexpr Major kK = Major::K;
  static constexpr bool kIsBFloat16 = std::is_same_v<Element, BFloat16>;
  using ForBFloat16 = std::tuple<cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<kMajorA, kMajorB>,
                                 cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_SS<kMajorA, kMajorB>,
                                 cute::SM90::GMMA::MMA_64x192x16_F32BF16BF16_SS<kMajorA, kMajorB>,
                                 cute::SM90::GMMA::MMA_64x256x16_F32BF16BF16_SS<kMajorA, kMajorB>>;
  using ForFloat16 = std::tuple<cute::SM90::GMMA::MMA_64x64x16_F32F16F16_SS<kMajorA, kMajorB>,
                                cute::SM90::GMMA::MMA_64x128x16_F32F16F16_SS<kMajorA, kMajorB>,
                                cute::SM90::GMMA::MMA_64x192x16_F32F16F16_SS<kMajorA, kMajorB>,
                                cute::SM90::GMMA::MMA_64x256x16_F32F16F16_SS<kMajorA, kMajorB>>;
  using FromShared = std::tuple_element_t<kColumns / kBoxRows - 1,
                                          std::conditional_t<kIsBFloat16, ForBFloat16, ForFloat16>>;
  using FromRegisters = std::conditional_t<
      kColumns == 64,
      std::conditional_t<kIsBFloat16, cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<kK, kMajorB>,
                         cute::SM90::GMMA::MMA_64x64x16_F32F16F16_RS<kK, kMajorB>>,
      std::conditional_t<kIsBFloat16, cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_RS<kK, kMajorB>,
                         cute::SM90::GMMA::MMA_64x128x16_F32F16F16_RS<kK, kMajorB>>>;

  template <class Atom, std::size_t... kRegister, class... Operands>
  static FREENORM_DEVICE void call(Accumulator<kColumns>& tile, bool accumulate,
                                   std::index_sequence<kRegister...>, const Operands&... operands) {
    using cute::SM90::GMMA::ScaleOut;
    Atom::fma(operands...,
              (kRegister % 2 == 0 ? tile.pairs[kRegister / 4][kRegister / 2 % 2].x
                                  : tile.pairs[kRegister / 4][kRegister / 2 % 2].y)...,
              accumulate ? ScaleOut::One : ScaleOut::Zero);
  }
};

inline constexpr int kMmasPerKBlock = kBlockK / kWgmmaK;

struct BackToBack {
  template <class Issue>
  FREENORM_DEVICE void operator()(Issue issue) const {
#pragma unroll
    for (int mma = 0; mma < kMmasPerKBlock; ++mma) {
      issue(mma);
    }
  }
};

// Called by a whole warpgroup. Starts `tile (+)= a @ b.T` for each of the `tiles`, all as one
// batch. Each has a K-major box of a, and those follow each other. They share `kColumns / kBoxRows`
// boxes of b, which are K-major unless `b_transposed`.
//
// `run_mmas(issue)` calls `issue(mma)` for each of the K-block's steps. A warp stalls in a wgmma
// until the tensor cores have room, so work between them costs less than work after the last.
template <class Element, int kColumns, int kTiles, class A, class RunMmas>
FREENORM_DEVICE void wgmma_async(Accumulator<kColumns> (&tiles)[kTiles], const A& a,
                                 BoxDescriptor b, bool b_transposed, bool accumulate,
                                 RunMmas run_mmas) {
  const auto start = [&]<Major kMajorB>() {
    using Instruction = WgmmaInstruction<Element, kColumns, kMajorB>;
    run_mmas([&](int mma) {
      // Only the first wgmma needs this fence, but it also keeps ptxas from moving other work out
      // of its place between two wgmma.
      if (mma == 0 || !std::is_same_v<RunMmas, BackToBack>) {
        cute::warpgroup_arrive();
      }
      Instruction::issue(a, b, mma, tiles[0], accumulate || mma > 0);
      if constexpr (kTiles > 1) {
#pragma unroll
        for (int i = 1; i < kTiles; ++i) {
          Instruction::issue(a + i * kBoxBytes, b, mma, tiles[i], accumulate || mma > 0);
        }
      }
      if (mma + 1 == kMmasPerKBlock) {
        cute::warpgroup_commit_batch();
      }
    });
  };
  b_transposed ? start.template operator()<Major::MN>() : start.template operator()<Major::K>();
}

// Called by a whole warpgroup. Starts `tile (+)= a @ b.T` as one batch over `kBoxes` K-blocks,
// whose operands are `a_at(box)` and `b_at(box)`.
template <class Element, int kBoxes, Major kMajorB, Major kMajorA = Major::K, int kColumns,
          class AAt, class BAt>
FREENORM_DEVICE void wgmma_async_boxes(Accumulator<kColumns>& tile, AAt a_at, BAt b_at,
                                       bool accumulate) {
  cute::warpgroup_arrive();
#pragma unroll
  for (int mma = 0; mma < kBoxes * kMmasPerKBlock; ++mma) {
    WgmmaInstruction<Element, kColumns, kMajorB, kMajorA>::issue(
        a_at(mma / kMmasPerKBlock), b_at(mma / kMmasPerKBlock), mma % kMmasPerKBlock, tile,
        accumulate || mma > 0);
  }
  cute::warpgroup_commit_batch();
}

// Commits an empty batch, so that the number of pending batches is the same on every path.
FREENORM_DEVICE void wgmma_commit_empty() {
  cute::warpgroup_arrive();
  cute::warpgroup_commit_batch();
}

// Keeps the compiler from moving work on a tile across this point.
template <int kColumns>
FREENORM_DEVICE void fence_operand(Accumulator<kColumns>& tile) {
  tile.for_each([](float2& pair, int, int) {
    cute::warpgroup_fence_operand(pair.x);
    cute::warpgroup_fence_operand(pair.y);
  });
}

// Waits for all but the latest `kPending` batches. Only after this may `tile` be read or written.
template <int kPending = 0, int kColumns>
FREENORM_DEVICE void wgmma_wait(Accumulator<kColumns>& tile) {
  cute::warpgroup_wait<kPending>();
  fence_operand(tile);
}

}  // namespace freenorm::detail
