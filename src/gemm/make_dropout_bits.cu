// A CTA makes a few words for each row of one row of tiles.
#include "device/launch.cuh"
#include "gemm/make_dropout_bits.h"

namespace freenorm::detail {
namespace {

constexpr int kCtaWords = 4;

__global__ __launch_bounds__(kBlockTileRows) void dropout_bits_kernel(DropoutParams dropout,
                                                                      DropoutBits bits) {
  constexpr int kWordRuns = DropoutBits::kWordColumns / kDropoutColumns;
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const std::uint64_t key = *dropout.seed;
  const int row = blockIdx.x * kBlockTileRows + threadIdx.x;
  const int first = blockIdx.y * kCtaWords;
#pragma unroll 1
  for (int word = first; word < min(first + kCtaWords, bits.words); ++word) {
    std::uint32_t kept = 0;
#pragma unroll
    for (int run = 0; run < kWordRuns; ++run) {
      kept |= dropout.kept_bits(key, row, word * kWordRuns + run) << run * kDropoutColumns;
    }
    *bits.at(row, word) = kept;
  }
}

}  // namespace

cudaError_t launch_dropout_bits(const DropoutParams& dropout, const DropoutBits& bits,
                                cudaStream_t stream) {
  const Grid grid{.ctas = dim3(bits.rows / kBlockTileRows, ceil_div(bits.words, kCtaWords)),
                  .threads = kBlockTileRows,
                  .mode = LaunchMode::kProgrammatic};
  return launch_plain(dropout_bits_kernel, grid, stream, dropout, bits);
}

}  // namespace freenorm::detail
