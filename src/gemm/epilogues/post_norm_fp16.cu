// The fp16 instances of the post-norm GEMM. One file per dtype lets them compile in parallel.
#include "gemm/epilogues/post_norm.cuh"

namespace freenorm::detail {

GemmKernel post_norm_kernel_fp16(TileShape tile) {
  return gemm_kernel_for<PostNorm, Float16>(tile);
}

}  // namespace freenorm::detail
