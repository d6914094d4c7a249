// Each head group takes one head of one row.
#include "device/launch.cuh"
#include "heads/head_slice.cuh"
#include "heads/streaming_heads.h"

namespace freenorm::detail {
namespace {

template <bool kInChunks>
__global__ __launch_bounds__(kHeadCtaThreads, kInChunks ? 3 : 2) void streaming_heads_kernel(
    const __grid_constant__ StreamingHeadsParams params, HeadGrid grid) {
  const HeadParams& transform = params.transform;
  const HeadThread<kInChunks> thread(transform.layout, grid.group_size);
  // The CTAs run in reverse, because the product's last rows are still in L2.
  const auto [row, head] = grid.place(gridDim.x - 1 - blockIdx.x, thread.group());
  const int kind = head < params.parts[kQuery].heads ? kQuery : kKey;
  const StreamingHeadsParams::Part& part = params.parts[kind];
  const int own_head = kind == kQuery ? head : head - params.parts[kQuery].heads;
  const int column = own_head * transform.layout.size;
  const bool is_inside = row < params.rows;

  SliceValues values;
  SliceAngles angles;
  if (is_inside) {
    values =
        thread.read(part.product.data, part.product.dtype, row * part.product.row_stride + column);
    angles = thread.angles(transform.tables, row);
  }
  SliceValues bias = thread.read(part.bias, column);
  for_each_in_slice([&](int i) { values[i] += bias[i]; });
  if (transform.has_norm) {
    const NormParams& norm = transform.norms[kind];
    const float rstd = thread.normalize(values, norm.subtracts_mean, norm.eps);
    if (const auto& [normalized, rstds] = params.saves; is_inside && normalized.data != nullptr) {
      thread.write(values, normalized, row, head);
      if (thread.column(0) == 0) {
        static_cast<float*>(rstds.data)[row * rstds.row_stride + head] = rstd;
      }
    }
    SliceValues weight = thread.read(norm.weight);
    bias = thread.read(norm.bias);
    for_each_in_slice(
        [&](int i) { values[i] = fmaf(values[i], norm.gain_offset + weight[i], bias[i]); });
  }
  if (is_inside) {
    thread.template rotate<1>(values, angles);
    thread.write(values, part.output, row, own_head);
  }
}

}  // namespace

cudaError_t launch_streaming_heads(const StreamingHeadsParams& params, cudaStream_t stream) {
  const auto& [query, key] = params.parts;
  const int size = params.transform.layout.size;
  const bool in_chunks =
      allows_chunks(size, params.transform, query.product, query.bias, query.output, key.product,
                    key.bias, key.output, params.saves.normalized);
  const HeadGrid grid{head_group_size(size), query.heads + key.heads, params.rows};
  return launch_plain(in_chunks ? streaming_heads_kernel<true> : streaming_heads_kernel<false>,
                      {static_cast<unsigned>(grid.ctas()), kHeadCtaThreads}, stream, params, grid);
}

}  // namespace freenorm::detail
