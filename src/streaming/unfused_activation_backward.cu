// Each thread keeps eight columns, and moves down one stripe of rows.
#include "device/activation.h"
#include "device/launch.cuh"
#include "device/layout.h"
#include "streaming/row_segment.cuh"
#include "streaming/unfused_activation_backward.h"

namespace freenorm::detail {
namespace {

constexpr unsigned kCtaThreads = 256;
constexpr int kThreadElements = 8;

template <Access kAccess>
__global__ __launch_bounds__(kCtaThreads) void activation_backward_kernel(
    const __grid_constant__ UnfusedActivationBackwardParams params, unsigned threads_across) {
  constexpr int kWidth = width_of(kAccess);
  const unsigned thread = blockIdx.x * kCtaThreads + threadIdx.x;
  const unsigned stripe = thread / threads_across;
  if (stripe >= params.stripes) {
    return;
  }
  const auto segment_of = [&](unsigned row) {
    return RowSegment<kAccess, kThreadElements>(row, thread % threads_across * kWidth,
                                                threads_across * kWidth, params.input.grad.columns);
  };
  const auto add = [](float& sum, float term) { sum += term; };
  auto input_sums = segment_of(stripe);
  auto factor_sums = segment_of(stripe);
  for (unsigned row = stripe; row < params.input.grad.rows; row += params.stripes) {
    auto input = segment_of(row);
    auto grad_factor = segment_of(row);
    input.read(params.input.values, Replace{});
    grad_factor.read(params.product, Replace{});
    auto grad_input = grad_factor;
    grad_input.read(params.factor.values, Multiply{});
    with_activation(params.activation, [&](auto activate) {
      grad_input.zip([&](float& grad,
                         float x) { grad = chain<decltype(activate)>(grad, without_overflow(x)); },
                     input);
      input.zip([&](float& x) { x = activate(without_overflow(x)); });
    });
    grad_factor.zip([](float& grad, float activated) { grad *= activated; }, input);
    grad_input.write(params.input.grad);
    grad_factor.write(params.factor.grad);
    input_sums.zip(add, grad_input);
    factor_sums.zip(add, grad_factor);
  }
  input_sums.write(params.input.parts);
  factor_sums.write(params.factor.parts);
}

}  // namespace

cudaError_t launch_unfused_activation_backward(const UnfusedActivationBackwardParams& params,
                                               cudaStream_t stream) {
  const std::int64_t columns = params.input.grad.columns;
  const bool in_chunks = allows_chunks(columns, params.product, params.input.values,
                                       params.input.grad, params.factor.values, params.factor.grad);
  const auto across = static_cast<unsigned>(ceil_div<std::int64_t>(columns, kThreadElements));
  return launch_plain(in_chunks ? activation_backward_kernel<Access::kChunks>
                                : activation_backward_kernel<Access::kElements>,
                      {ceil_div(across * params.stripes, kCtaThreads), kCtaThreads}, stream, params,
                      across);
}

}  // namespace freenorm::detail
