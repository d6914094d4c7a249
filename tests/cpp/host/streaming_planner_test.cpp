// The workspace of a streaming backward pass holds what its kernels write, and little more.
#include <gtest/gtest.h>

#include "../support/log_uniform.h"
#include "../support/queue_bytes.h"
#include "backward_arguments.h"
#include "host/normalize/planner.h"
#include "imagined_devices.h"
#include "norm/row_gradient.h"

namespace freenorm::detail {
namespace {

using Normalize = NormalizeBackwardArguments;
using Fold = FoldBackwardArguments;

template <class Check>
void for_each_matrix(Check check) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const bool is_largest = trial == 0;
    const std::int64_t rows = is_largest ? kMaxExtent : log_uniform(26, random);
    const std::int64_t columns =
        is_largest ? kMaxExtent : log_uniform(16, random) * (trial % 2 == 0 ? 8 : 1);
    check(rows, columns);
    ASSERT_FALSE(testing::Test::HasFailure()) << rows << " x " << columns;
  }
}

void expect_aligned_parts(const StreamingConfig& config, std::size_t column_sums) {
  EXPECT_GE(config.parts_bytes, config.shape.parts_bytes());
  EXPECT_EQ(config.parts_bytes % Workspace::kAlignment, 0);
  EXPECT_EQ(config.segment_sums_bytes % Workspace::kAlignment, 0);
  EXPECT_EQ(config.plan.workspace_bytes, queue_bytes(config.shape.queues()) +
                                             config.segment_sums_bytes +
                                             column_sums * config.parts_bytes);
}

TEST(StreamingPlanner, ANormHasPartsForEachColumnSumThatIsWanted) {
  for_each_matrix([](std::int64_t m, std::int64_t n) {
    Normalize arguments = normalize_backward_arguments(m, n);
    std::size_t wanted = 3;
    expect_aligned_parts(streaming_config(arguments, kH200), wanted);
    for (auto* sum :
         {&arguments.grad_norm_weight, &arguments.grad_bias, &arguments.grad_norm_bias}) {
      sum->reset();
      expect_aligned_parts(streaming_config(arguments, kA100), --wanted);
    }
  });
}

TEST(StreamingPlanner, OnlyRowsThatTakeTwoPassesHaveRoomForTheirSums) {
  for_each_matrix([](std::int64_t m, std::int64_t n) {
    const StreamingConfig config = streaming_config(normalize_backward_arguments(m, n), kH200);
    const int segments = config.shape.segments;
    const std::size_t contents =
        config.shape.takes_two_passes() ? m * segments * sizeof(SegmentSums) : 0;
    EXPECT_GE(config.segment_sums_bytes, contents);
    EXPECT_LT(config.segment_sums_bytes, contents + Workspace::kAlignment);
  });
}

TEST(StreamingPlanner, AFoldHasPartsButNoRowSums) {
  for_each_matrix([](std::int64_t k, std::int64_t n) {
    Fold arguments = fold_backward_arguments(k, n);
    expect_aligned_parts(streaming_config(arguments, kH200), 2);
    arguments.grad_norm_weight.reset();
    expect_aligned_parts(streaming_config(arguments, kH200), 1);
    arguments.grad_norm_bias.reset();
    expect_aligned_parts(streaming_config(arguments, kH200), 0);
  });
}

TEST(StreamingPlanner, PartsDoNotGrowWithTheRowsPastEightForEachSm) {
  const auto bytes = [](std::int64_t m) {
    return streaming_config(normalize_backward_arguments(m, 1024), kH200).plan.workspace_bytes;
  };
  EXPECT_EQ(bytes(4096), 3 * kH200.sm_count * 1024 * 4);
  EXPECT_EQ(bytes(1 << 20), 8 * bytes(4096) + most_queue_bytes(kH200));
  EXPECT_EQ(bytes(kMaxExtent), bytes(1 << 20));
}

TEST(StreamingPlanner, EmptyMatricesNeedNoWorkspace) {
  for (const auto& [rows, columns] : {std::pair{0, 24}, {0, 20000}, {5, 0}}) {
    EXPECT_EQ(
        streaming_config(normalize_backward_arguments(rows, columns), kH200).plan.workspace_bytes,
        0);
    EXPECT_EQ(streaming_config(fold_backward_arguments(rows, columns), kH200).plan.workspace_bytes,
              0);
  }
}

template <class Arguments>
void expect_chunks_until(const Arguments& aligned,
                         const std::vector<std::function<void(Arguments&)>>& changes,
                         Access access = Access::kChunks) {
  EXPECT_EQ(streaming_config(aligned, kH200).shape.access, access);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Arguments arguments = aligned;
    changes[i](arguments);
    EXPECT_EQ(streaming_config(arguments, kH200).shape.access, Access::kElements) << "change " << i;
  }
}

TEST(StreamingPlanner, ANormMovesChunksOnlyIfEveryOperandIsAligned) {
  expect_chunks_until(normalize_backward_arguments(5, 24),
                      {
                          [](Normalize& a) { a = normalize_backward_arguments(1, 20); },
                          [](Normalize& a) { a.grad_output.row_stride = 28; },
                          [](Normalize& a) { a.x.data = &memory[4]; },
                          [](Normalize& a) { a.norm.weight = misaligned_vector(24); },
                          [](Normalize& a) { a.grad_sum->row_stride = 26; },
                          [](Normalize& a) { a.grad_input->data = &memory[8]; },
                          [](Normalize& a) { a.grad_input_copy->data = &memory[2]; },
                      });
}

Normalize ragged_arguments() {
  Normalize arguments = normalize_backward_arguments(5, 101);
  arguments.grad_bias.reset();
  return arguments;
}

TEST(StreamingPlanner, RowsAreRaggedOnlyIfEveryOperandIsAlignedAndHasNoPadding) {
  expect_chunks_until(ragged_arguments(),
                      {
                          [](Normalize& a) { a.grad_output.row_stride = 104; },
                          [](Normalize& a) { a.x.data = &memory[4]; },
                          [](Normalize& a) { a.norm.weight = misaligned_vector(101); },
                          [](Normalize& a) { a.grad_sum->row_stride = 109; },
                          [](Normalize& a) { a.grad_input->data = &memory[8]; },
                          [](Normalize& a) { a.grad_input_copy->data = &memory[2]; },
                          [](Normalize& a) { a.grad_bias = vector(101); },
                      },
                      Access::kRagged);
}

TEST(StreamingPlanner, RaggedRowsOfThreeFp32InputsNeedTheSharedMemoryForThem) {
  Normalize arguments = ragged_arguments();
  arguments.grad_output.dtype = DType::kFloat32;
  DeviceFacts device = kA100;
  device.shared_bytes = kRaggedSharedBytes;
  EXPECT_EQ(streaming_config(arguments, device).shape.access, Access::kRagged);
  device.shared_bytes = 99 * 1024;
  EXPECT_EQ(streaming_config(arguments, device).shape.access, Access::kElements);
}

TEST(StreamingPlanner, AFoldMovesChunksOnlyIfEveryOperandIsAligned) {
  expect_chunks_until(fold_backward_arguments(5, 24),
                      {
                          [](Fold& a) { a = fold_backward_arguments(1, 20); },
                          [](Fold& a) { a.norm.weight = misaligned_vector(24); },
                          [](Fold& a) { a.norm.bias = misaligned_vector(24); },
                          [](Fold& a) { a.weight.row_stride = 28; },
                          [](Fold& a) { a.grad_folded->data = &memory[4]; },
                          [](Fold& a) { a.grad_weight->data = &memory[2]; },
                      });
}

TEST(StreamingPlanner, NamesItsKernel) {
  const Plan norm = streaming_config(normalize_backward_arguments(5, 24), kH200).plan;
  EXPECT_FALSE(norm.fused());
  EXPECT_EQ(norm.kernel(), "the streaming backward pass");
  EXPECT_EQ(streaming_config(fold_backward_arguments(5, 24), kH200).plan.kernel(),
            "the fold's backward pass");
}

}  // namespace
}  // namespace freenorm::detail
