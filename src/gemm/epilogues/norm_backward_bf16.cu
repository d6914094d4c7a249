// The bf16 instances of the norm-backward GEMM.
#include "gemm/epilogues/norm_backward.cuh"

namespace freenorm::detail {

GemmKernel norm_backward_kernel_bf16(TileShape tile) {
  return gemm_kernel_for<NormBackward, BFloat16>(tile);
}

}  // namespace freenorm::detail
