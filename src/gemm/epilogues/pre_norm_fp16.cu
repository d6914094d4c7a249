// The fp16 instances of the pre-norm GEMM. One file per dtype lets them compile in parallel.
#include "gemm/epilogues/pre_norm.cuh"

namespace freenorm::detail {

GemmKernel pre_norm_kernel_fp16(TileShape tile) { return gemm_kernel_for<PreNorm, Float16>(tile); }

}  // namespace freenorm::detail
