// Each thread keeps eight columns, and moves down one stripe of rows.
#include <cstdint>
#include <type_traits>

#include "device/activation.h"
#include "device/launch.cuh"
#include "device/layout.h"
#include "streaming/row_segment.cuh"
#include "streaming/unfused_activation_backward.h"

namespace freenorm::detail {
namespace {

constexpr unsigned kCtaThreads = 256;
constexpr int kThreadElements = 8;

// What the kernel reads besides the product. Each has instances of its own.
enum class Reads : std::uint8_t { kInput, kInputAndFactor, kMask };

template <Access kAccess>
using Segment = RowSegment<kAccess, kThreadElements>;

// The mask's layout, as a matrix of bytes. Its dtype means nothing.
FREENORM_DEVICE ConstMatrix bytes_of(const Mask& mask) {
  return {mask.data, {}, mask.rows, mask.columns, mask.row_stride};
}

// Sets `input` to 0 where the mask is true, and to 1 elsewhere.
template <Access kAccess>
FREENORM_DEVICE void read_signs(const Mask& is_cut, Segment<kAccess>& input) {
  using Row = Segment<kAccess>;
  using Bytes = std::conditional_t<Row::kWidth == 1, std::uint8_t, std::uint64_t>;
  const auto* first = input.template first_in<const std::uint8_t>(bytes_of(is_cut));
  typename Row::template Stored<float> signs[Row::kChunks];
#pragma unroll
  for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
    const auto* source = reinterpret_cast<const Bytes*>(first + input.offset_of(chunk));
    const Bytes bytes = input.has(chunk) ? *source : 0;
#pragma unroll
    for (int i = 0; i < Row::kWidth; ++i) {
      signs[chunk].elements[i] = (bytes >> (8 * i) & 0xFF) == 0 ? 1 : 0;
    }
  }
  input.read_loaded(signs, Replace{});
}

// The parts are in fp32, whatever the instance's dtype.
template <Access kAccess>
FREENORM_DEVICE void write_parts(const Segment<kAccess>& sums, const Matrix& parts) {
  if (parts.data != nullptr) {
    sums.write_from(sums.template first_in<float>(parts));
  }
}

template <Access kAccess, Reads kReads>
__global__ __launch_bounds__(kCtaThreads) void activation_backward_kernel(
    const __grid_constant__ UnfusedActivationBackwardParams params, unsigned threads_across) {
  constexpr int kWidth = width_of(kAccess);
  constexpr bool kIsGated = kReads == Reads::kInputAndFactor;
  const unsigned thread = blockIdx.x * kCtaThreads + threadIdx.x;
  const unsigned stripe = thread / threads_across;
  if (stripe >= params.stripes) {
    return;
  }
  const auto segment_of = [&](unsigned row) {
    return Segment<kAccess>(row, thread % threads_across * kWidth, threads_across * kWidth,
                            params.input.grad.columns);
  };
  const auto add = [](float& sum, float term) { sum += term; };
  auto input_sums = segment_of(stripe);
  auto factor_sums = segment_of(stripe);
  for (unsigned row = stripe; row < params.input.grad.rows; row += params.stripes) {
    auto input = segment_of(row);
    auto grad_factor = segment_of(row);
    // The assumptions remove the branches between a row's loads, which are then in flight together.
    // The launcher's choice of the instance makes them true.
    if constexpr (kAccess != Access::kElements) {
      __builtin_assume(input.has(0));
      __builtin_assume(params.product.data != nullptr);
    }
    if constexpr (kReads == Reads::kMask) {
      read_signs(params.is_cut, input);
    } else {
      __builtin_assume(params.input.values.data != nullptr);
      input.read(params.input.values, Replace{});
    }
    grad_factor.read(params.product, Replace{});
    auto grad_input = grad_factor;
    if constexpr (kIsGated) {
      __builtin_assume(params.factor.values.data != nullptr);
      grad_input.read(params.factor.values, Multiply{});
    }
    with_activation(params.activation, [&](auto activate) {
      grad_input.zip([&](float& grad,
                         float x) { grad = chain<decltype(activate)>(grad, without_overflow(x)); },
                     input);
      input.zip([&](float& x) { x = activate(without_overflow(x)); });
    });
    grad_input.write(params.input.grad);
    input_sums.zip(add, grad_input);
    if constexpr (kIsGated) {
      grad_factor.zip([](float& grad, float activated) { grad *= activated; }, input);
      grad_factor.write(params.factor.grad);
      factor_sums.zip(add, grad_factor);
    }
  }
  write_parts(input_sums, params.input.parts);
  write_parts(factor_sums, params.factor.parts);
}

template <Access kAccess>
auto kernel_for(const UnfusedActivationBackwardParams& params) {
  return params.is_cut.data != nullptr ? activation_backward_kernel<kAccess, Reads::kMask>
         : params.factor.values.data != nullptr
             ? activation_backward_kernel<kAccess, Reads::kInputAndFactor>
             : activation_backward_kernel<kAccess, Reads::kInput>;
}

bool mask_suits_chunks(const Mask& mask) {
  return is_aligned(mask.data, kThreadElements) && mask.row_stride % kThreadElements == 0;
}

}  // namespace

cudaError_t launch_unfused_activation_backward(const UnfusedActivationBackwardParams& params,
                                               cudaStream_t stream) {
  const Matrix& grad = params.input.grad;
  const bool in_chunks = params.product.data != nullptr && mask_suits_chunks(params.is_cut) &&
                         allows_chunks(grad.columns, params.product, params.input.values, grad,
                                       params.factor.values, params.factor.grad);
  const auto kernel = !in_chunks                      ? kernel_for<Access::kElements>(params)
                      : grad.dtype == DType::kFloat16 ? kernel_for<Access::kFloat16Chunks>(params)
                                                      : kernel_for<Access::kBFloat16Chunks>(params);
  const auto across = static_cast<unsigned>(ceil_div<std::int64_t>(grad.columns, kThreadElements));
  return launch_plain(kernel, {ceil_div(across * params.stripes, kCtaThreads), kCtaThreads}, stream,
                      params, across);
}

}  // namespace freenorm::detail
