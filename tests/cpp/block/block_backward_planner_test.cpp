// A block's backward pass fits in shared memory and in its workspace, and does no needless work.
#include <gtest/gtest.h>

#include "../host/backward_arguments.h"
#include "../host/imagined_devices.h"
#include "../support/log_uniform.h"
#include "block_backward_arguments.h"
#include "host/normalize/block_planner.h"

namespace freenorm::detail {
namespace {

using Arguments = NormalizeBackwardArguments;

DeviceFacts with_shared_kib(DeviceFacts device, int kib) {
  device.shared_bytes = kib * 1024;
  return device;
}

const DeviceFacts kHopper = with_shared_kib(kH200, 227);

BlockBackwardParams params_for(const Arguments& arguments) {
  return block_params(arguments, streaming_config(arguments, kHopper), memory.data());
}

// Every input is present, and in fp32.
Arguments largest_call(std::int64_t samples, std::int64_t sample_rows, std::int64_t n) {
  Arguments call = block_backward_arguments(samples, sample_rows, n);
  add_branch_norm(call);
  call.grad_output_copy = call.branch.rows = call.grad_output = call.x =
      call.grad_sum.value_or(ConstMatrix{});
  call.sample_affine.weight = call.branch.branch.scale = matrix(samples, n, DType::kFloat32);
  return call;
}

void expect_room_in_a_cta(const BlockBackwardParams& params, const StreamingGrid& shape,
                          const DeviceFacts& device) {
  EXPECT_EQ(shape.threads_per_row * shape.row_groups, shape.warps() * kWarpSize);
  EXPECT_LE(shape.warps() * kWarpSize, kBlockThreads);
  EXPECT_GE(shape.segments * shape.segment_columns(), params.grad_output().columns);
  EXPECT_FALSE(shape.in_clusters || is_ragged(shape.access));
  EXPECT_LE(shape.warps() * params.stages * params.warp_stage_bytes + kBlockStaticBytes,
            device.shared_bytes);
}

// The parts follow one another, each with room for what the kernel writes there.
void expect_room_in_the_workspace(const BlockBackwardParams& params,
                                  const StreamingConfig& config) {
  const StreamingGrid& shape = config.shape;
  const ConstMatrix& rows = params.grad_output();
  std::size_t used = shape.queues().bytes();
  const auto expect_next = [&](const void* part, std::size_t bytes) {
    const std::size_t offset = static_cast<const std::byte*>(part) - memory.data();
    EXPECT_EQ(offset, round_up(used, Workspace::kAlignment));
    used = offset + bytes;
  };
  for (const BlockNorm& norm : {params.norm, params.branch_norm}) {
    EXPECT_EQ(norm.backward.pass == RowPass::kApply, norm.is_present && shape.segments > 1);
    if (norm.backward.pass == RowPass::kApply) {
      expect_next(norm.backward.segment_sums, rows.rows * shape.segments * sizeof(SegmentSums));
    }
  }
  const std::int64_t slot_floats =
      params.strips.slots() * slot_columns(static_cast<int>(rows.columns));
  for (const ParameterSums& sums : params.sums) {
    if (sums.wanted()) {
      const bool has_slots = sums.kind == ParameterSums::Kind::kSamples;
      expect_next(sums.parts, has_slots ? slot_floats * sizeof(float) : shape.parts_bytes());
    }
  }
  EXPECT_EQ(config.plan.workspace_bytes, round_up(used, Workspace::kAlignment));
}

TEST(BlockBackwardPlanner, AnyCallFitsOnAnyGpu) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 1000; ++trial) {
    const std::int64_t samples = 1 + log_uniform(10, random);
    const std::int64_t sample_rows = 1 + log_uniform(12, random);
    const std::int64_t n = (1 + log_uniform(13, random)) * (trial % 4 == 0 ? 1 : 8);
    SCOPED_TRACE(testing::Message() << samples << " x " << sample_rows << " x " << n);
    const Arguments call =
        (trial % 3 == 0 ? largest_call : block_backward_arguments)(samples, sample_rows, n);
    for (const DeviceFacts& device :
         {kHopper, with_shared_kib(kA100, 163), with_shared_kib(kFewSms, 99)}) {
      const StreamingConfig config = streaming_config(call, device);
      const BlockBackwardParams params = block_params(call, config, memory.data());
      expect_room_in_a_cta(params, config.shape, device);
      expect_room_in_the_workspace(params, config);
    }
  }
}

TEST(BlockBackwardPlanner, CommonBlocksTakeOnePassInChunksWithLittleWorkspace) {
  for (const std::int64_t n : {768, 1024, 1152, 2048, 4096, 6144}) {
    for (const std::int64_t sample_rows : {197, 256, 2048}) {
      Arguments call = block_backward_arguments(32768 / sample_rows, sample_rows, n);
      add_branch_norm(call);
      const StreamingConfig config = streaming_config(call, kHopper);
      EXPECT_EQ(config.shape.access, Access::kChunks);
      EXPECT_EQ(config.shape.segments, 1);
      EXPECT_EQ(config.shape.ctas_down, kHopper.sm_count);
      EXPECT_LT(config.plan.workspace_bytes, call.x.rows * n * size_of(call.x.dtype) / 3);
    }
  }
}

TEST(BlockBackwardPlanner, OnlyAMisalignedOperandThatIsUsedCostsTheChunks) {
  Arguments call = block_backward_arguments(4, 16, 768);
  call.branch.branch.scale = call.branch.grad_scale = Matrix{&memory[2], DType::kBFloat16, 4, 1};
  EXPECT_EQ(streaming_config(call, kHopper).shape.access, Access::kChunks);
  call.branch.rows = ConstMatrix{&memory[2], call.x.dtype, call.x.rows, call.x.columns};
  EXPECT_EQ(streaming_config(call, kHopper).shape.access, Access::kElements);
  call.branch.grad_scale.reset();
  EXPECT_EQ(streaming_config(call, kHopper).shape.access, Access::kChunks);
}

TEST(BlockBackwardPlanner, WhatNoGradientNeedsIsNotRead) {
  Arguments call = block_backward_arguments(4, 16, 768);
  call.branch.grad_scale.reset();
  EXPECT_FALSE(params_for(call).inputs[BlockInput::kBranchRows].is_present());
  EXPECT_TRUE(params_for(call).dropout.is_present());
  call.branch.grad_term.reset();
  call.grad_bias.reset();
  EXPECT_FALSE(params_for(call).inputs[BlockInput::kScale].is_present());
  EXPECT_FALSE(params_for(call).dropout.is_present());
  EXPECT_TRUE(params_for(call).norm.needs_grad_input);
  call.grad_input.reset();
  EXPECT_FALSE(params_for(call).inputs[BlockInput::kGradSum].is_present());
  EXPECT_FALSE(params_for(call).norm.needs_grad_input);
}

TEST(BlockBackwardPlanner, APlainNormKeepsItsOwnKernel) {
  Arguments call = normalize_backward_arguments(64, 768);
  EXPECT_FALSE(has_block_options(call));
  call.branch.grad_term = matrix(64, 768);
  EXPECT_TRUE(has_block_options(call));
}

TEST(BlockBackwardPlanner, AnEmptyCallNeedsNoWorkspace) {
  for (const Arguments& call : {block_backward_arguments(0, 5, 64), largest_call(3, 0, 64),
                                block_backward_arguments(3, 5, 0)}) {
    EXPECT_EQ(streaming_config(call, kHopper).plan.workspace_bytes, 0);
  }
}

}  // namespace
}  // namespace freenorm::detail
