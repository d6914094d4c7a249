// The fold's backward pass, as a persistent row loop over the weight.
#include <array>

#include "streaming/fold/fold_backward.h"
#include "streaming/row_loop.cuh"

namespace freenorm::detail {
namespace {

template <Access kAccess>
FREENORM_DEVICE void run_part(const FoldBackwardParams& params, const RowLoop<kAccess>& row_loop,
                              std::byte* scratch) {
  const auto gain = row_loop.columns_of(params.norm.weight, params.norm.gain_offset);
  const auto shift = row_loop.columns_of(params.norm.bias, 0);
  auto grad_gain = row_loop.at(0);
  auto grad_shift = row_loop.at(0);
  row_loop.for_each_row([&](int row) {
    const float grad_bias =
        params.grad_bias != nullptr && row < params.weight.rows ? params.grad_bias[row] : 0;
    auto gradient = row_loop.at(row);
    gradient.read(params.grad_folded, Replace{});
    if (params.grad_norm_weight.wanted() || params.grad_norm_bias.wanted()) {
      auto weight = row_loop.at(row);
      weight.read(params.weight, Replace{});
      grad_gain.zip([](float& sum, float w, float g) { sum = fmaf(w, g, sum); }, weight, gradient);
      grad_shift.zip([&](float& sum, float w) { sum = fmaf(w, grad_bias, sum); }, weight);
    }
    gradient.zip(
        [&](float& g, float scale, float offset) { g = fmaf(g, scale, grad_bias * offset); }, gain,
        shift);
    gradient.write(params.grad_weight);
  });
  row_loop.leave_part(params.grad_norm_weight, grad_gain, scratch);
  row_loop.leave_part(params.grad_norm_bias, grad_shift, scratch);
}

template <Access kAccess>
__global__ __launch_bounds__(kMaxThreadsPerRow, 1) void fold_backward_kernel(
    const __grid_constant__ FoldBackwardParams params, const __grid_constant__ RowQueues queues) {
  extern __shared__ __align__(16) std::byte scratch[];
  PartScheduler::for_each_part(queues, [&](int part) FREENORM_INLINE_LAMBDA {
    run_part<kAccess>(params, {queues, part, params.weight}, scratch);
  });
}

}  // namespace

cudaError_t launch_fold_backward(const FoldBackwardParams& params, const StreamingGrid& shape,
                                 cudaStream_t stream) {
  const auto kernel = shape.access == Access::kChunks ? fold_backward_kernel<Access::kChunks>
                                                      : fold_backward_kernel<Access::kElements>;
  const cudaError_t error = shape.parts() > 0 ? launch_plain(kernel, grid_of(shape), stream, params,
                                                             RowQueues(shape, params.queues))
                                              : cudaSuccess;
  const std::array sums{params.grad_norm_weight, params.grad_norm_bias};
  return error != cudaSuccess ? error : launch_add_parts(sums, shape, stream);
}

}  // namespace freenorm::detail
