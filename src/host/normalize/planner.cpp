// There is only one way to run a streaming backward kernel, so planning only sizes it.
#include "host/normalize/planner.h"

#include "device/layout.h"
#include "host/runtime/workspace.h"
#include "norm/row_gradient.h"

namespace freenorm::detail {
namespace {

StreamingConfig sized(Operation operation, const StreamingGrid& shape, std::size_t row_bytes,
                      int sums) {
  const std::size_t parts_bytes = padded(shape.parts_bytes());
  return {shape,
          row_bytes,
          parts_bytes,
          {.workspace_bytes = row_bytes + sums * parts_bytes,
           .reason = "there is no GEMM to fuse with",
           .operation = operation}};
}

}  // namespace

std::size_t segment_sums_bytes(std::int64_t rows, const StreamingGrid& shape) {
  return shape.takes_two_passes()
             ? padded(rows * shape.segments * std::int64_t{sizeof(SegmentSums)})
             : 0;
}

StreamingConfig streaming_config(const NormalizeBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const ConstMatrix& x = arguments.x;
  const bool in_chunks =
      allows_chunks(x.columns, x, arguments.grad_output, arguments.grad_sum, arguments.grad_input,
                    arguments.grad_input_copy, arguments.norm.weight);
  const StreamingGrid shape =
      StreamingGrid::of(x.rows, x.columns, in_chunks, device.sm_count, device.is_hopper());
  return sized(
      Operation::kNormalizeBackward, shape, segment_sums_bytes(x.rows, shape),
      count_present(arguments.grad_norm_weight, arguments.grad_norm_bias, arguments.grad_bias));
}

StreamingConfig streaming_config(const FoldBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const ConstMatrix& weight = arguments.weight;
  const bool in_chunks =
      allows_chunks(weight.columns, weight, arguments.grad_folded, arguments.grad_weight,
                    arguments.norm.weight, arguments.norm.bias);
  return sized(Operation::kFoldBackward,
               StreamingGrid::of(weight.rows, weight.columns, in_chunks, device.sm_count), 0,
               count_present(arguments.grad_norm_weight, arguments.grad_norm_bias));
}

}  // namespace freenorm::detail
