// The table of GEMM kernels. The planners draw their candidates from it, the launchers find their
// kernels in it, and CMake reads it to compile each row in each of kBuiltDTypes. It needs no CUDA.
#pragma once

#include "device/built_dtypes.h"
#include "gemm/instances.h"

namespace freenorm::detail {

template <template <TileShape, class> class EpilogueFor>
struct GemmRow;

// NOLINTBEGIN(bugprone-macro-parentheses): a class's name cannot be in parentheses.
#define FREENORM_GEMM_ROW(Epilogue, header, tiles) \
  template <TileShape, class>                      \
  class Epilogue;                                  \
  template <>                                      \
  struct GemmRow<Epilogue> {                       \
    static constexpr const auto& kTiles = tiles;   \
  }
// NOLINTEND(bugprone-macro-parentheses)

// A row is one line: an epilogue's class, its header in gemm/epilogues, and its list of tiles.
FREENORM_GEMM_ROW(PreNorm, pre_norm, kTileShapes);
FREENORM_GEMM_ROW(Activate, activate, kPingPongTileShapes);
FREENORM_GEMM_ROW(TransformHeads, transform_heads, kHeadTileShapes);
FREENORM_GEMM_ROW(ActivationBackward, activation_backward, kGateTileShapes);
FREENORM_GEMM_ROW(Block, block, kBlockTileShapes);
FREENORM_GEMM_ROW(NormBackward, norm_backward, kTileShapes);
FREENORM_GEMM_ROW(PostNorm, post_norm, kTileShapes);
FREENORM_GEMM_ROW(Residual, residual, kTileShapes);

#undef FREENORM_GEMM_ROW

// What tells the instances of one epilogue apart.
struct GemmKey {
  DType dtype;
  TileShape tile;
};

// The result has a null function if the table or this build has no such kernel.
template <template <TileShape, class> class EpilogueFor>
GemmKernel find_kernel(GemmKey key) {
  return find_instance<kBuiltDTypes>(key.dtype, [&]<DType kDType>() {
    return find_gemm_instance<EpilogueFor, kDType, GemmRow<EpilogueFor>::kTiles>(key.tile);
  });
}

}  // namespace freenorm::detail
