// There is only one way to run a streaming backward kernel, so planning only sizes it.
#include "host/normalize/planner.h"

#include "device/layout.h"
#include "host/normalize/block_planner.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

template <class Arguments>
StreamingConfig with_plan(StreamingConfig config, const Arguments& arguments, Operation operation) {
  config.parts_bytes = padded(config.shape.parts_bytes());
  config.plan = streaming_plan(operation, lay_out(arguments, config, nullptr).bytes);
  return config;
}

Access access_of(const NormalizeBackwardArguments& arguments, const DeviceFacts& device) {
  const ConstMatrix& x = arguments.x;
  const Access access =
      access_for(x.columns, x, arguments.grad_output, arguments.grad_sum, arguments.grad_input,
                 arguments.grad_input_copy, arguments.norm.weight);
  const bool has_three_fp32_inputs =
      arguments.grad_sum && arguments.grad_sum->dtype == DType::kFloat32 &&
      x.dtype == DType::kFloat32 && arguments.grad_output.dtype == DType::kFloat32;
  const bool lacks_room =
      is_ragged(access) && has_three_fp32_inputs && device.shared_bytes < kRaggedSharedBytes;
  return lacks_room || (arguments.grad_bias && !sums_grad_bias(access)) ? Access::kElements
                                                                        : access;
}

}  // namespace

StreamingWorkspace lay_out(const NormalizeBackwardArguments& arguments,
                           const StreamingConfig& config, void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.queues = parts.allocate_for(config.shape.queues()),
          .segment_sums = parts.allocate<SegmentSums>(config.segment_sums_bytes),
          .grad_norm_weight = parts.allocate_for(arguments.grad_norm_weight, config.parts_bytes),
          .grad_norm_bias = parts.allocate_for(arguments.grad_norm_bias, config.parts_bytes),
          .grad_bias = parts.allocate_for(arguments.grad_bias, config.parts_bytes),
          .bytes = parts.used()};
}

StreamingWorkspace lay_out(const FoldBackwardArguments& arguments, const StreamingConfig& config,
                           void* workspace) {
  WorkspaceAllocator parts(workspace);
  return {.queues = parts.allocate_for(config.shape.queues()),
          .grad_norm_weight = parts.allocate_for(arguments.grad_norm_weight, config.parts_bytes),
          .grad_norm_bias = parts.allocate_for(arguments.grad_norm_bias, config.parts_bytes),
          .bytes = parts.used()};
}

Plan streaming_plan(Operation operation, std::size_t workspace_bytes) {
  return {.workspace_bytes = workspace_bytes,
          .reason = "there is no GEMM to fuse with",
          .operation = operation};
}

std::size_t segment_sums_bytes(std::int64_t rows, const StreamingGrid& shape) {
  return shape.takes_two_passes()
             ? padded(rows * shape.segments * std::int64_t{sizeof(SegmentSums)})
             : 0;
}

StreamingConfig streaming_config(const NormalizeBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  if (has_block_options(arguments)) {
    return block_config(arguments, device);
  }
  const ConstMatrix& x = arguments.x;
  const StreamingGrid shape = StreamingGrid::of(x.rows, x.columns, access_of(arguments, device),
                                                device.sm_count, device.resident_clusters);
  return with_plan({.shape = shape,
                    .segment_sums_bytes = segment_sums_bytes(x.rows, shape),
                    .shared_bytes = device.shared_bytes},
                   arguments, Operation::kNormalizeBackward);
}

StreamingConfig streaming_config(const FoldBackwardArguments& arguments,
                                 const DeviceFacts& device) {
  const ConstMatrix& weight = arguments.weight;
  const bool in_chunks =
      allows_chunks(weight.columns, weight, arguments.grad_folded, arguments.grad_weight,
                    arguments.norm.weight, arguments.norm.bias);
  return with_plan({.shape = StreamingGrid::of(weight.rows, weight.columns,
                                               in_chunks ? Access::kChunks : Access::kElements,
                                               device.sm_count)},
                   arguments, Operation::kFoldBackward);
}

}  // namespace freenorm::detail
