// Instantiates the GEMM kernel for one row of kernel_table.h in one dtype. CMake compiles this file
// once for each such pair, and passes the pair in the FREENORM_ macros.
#include "gemm/instances.h"

#include FREENORM_EPILOGUE_HEADER

namespace freenorm::detail {
namespace {

template <template <TileShape, class> class EpilogueFor, class Element, const auto& kTiles,
          std::size_t kIndex = 0>
GemmKernel instance_for(TileShape tile) {
  constexpr TileShape kTile = kTiles[kIndex];
  if (tile != kTile) {
    if constexpr (kIndex + 1 < kTiles.size()) {
      return instance_for<EpilogueFor, Element, kTiles, kIndex + 1>(tile);
    } else {
      return {};
    }
  }
  using Epilogue = EpilogueFor<kTile, Element>;
  constexpr int kSharedBytes = sizeof(GemmStorage<kTile, Element, Epilogue>);
  static_assert(kSharedBytes <= kMaxSharedBytes);
  auto* function = gemm_kernel<EpilogueFor, Element, kTile.rows, kTile.columns, kTile.is_ping_pong,
                               typename Epilogue::Params>;
  return {reinterpret_cast<const void*>(function), kTile, kSharedBytes, Epilogue::kSumsLinears};
}

}  // namespace

template <template <TileShape, class> class EpilogueFor, DType kDType, const auto& kTiles>
GemmKernel find_gemm_instance(TileShape tile) {
  return instance_for<EpilogueFor, ElementOf<kDType>, kTiles>(tile);
}

template GemmKernel find_gemm_instance<FREENORM_EPILOGUE, DType::FREENORM_DTYPE, FREENORM_TILES>(
    TileShape tile);

}  // namespace freenorm::detail
