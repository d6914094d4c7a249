// On any GPU and at any size, calls with heads ask only for what the GPU would accept.
#include <gtest/gtest.h>

#include "../simulated/simulation.h"
#include "imagined_projection.h"

namespace freenorm::detail {
namespace {

Allocate on(Simulation& gpu) {
  return [&gpu](std::int64_t bytes) { return gpu.allocate(bytes); };
}

Workspace workspace_for(const Plan& plan, Simulation& gpu) {
  return {gpu.allocate(static_cast<std::int64_t>(plan.workspace_bytes)), plan.workspace_bytes};
}

void run_forward(const ImaginedProjection& call, Simulation& gpu) {
  Plan plan;
  ASSERT_EQ(plan_norm_linear(call, plan).message, "");
  ASSERT_EQ(norm_linear(call, workspace_for(plan, gpu), nullptr).message, "");
}

void run_backward(const HeadsBackwardArguments& arguments, Simulation& gpu) {
  Plan plan;
  ASSERT_EQ(plan_heads_backward(arguments, plan).message, "");
  ASSERT_EQ(heads_backward(arguments, workspace_for(plan, gpu), nullptr).message, "");
}

TEST(SimulatedHeads, EveryGpuTakesEverySize) {
  for (int device = 0; device < std::ssize(kSimulatedGpus); ++device) {
    for (const std::int64_t rows : {0, 1, 65, 4096, 300000}) {
      for (const std::int64_t head_size : {2, 64, 80, 256}) {
        SCOPED_TRACE(testing::Message() << device << " " << rows << " " << head_size);
        Simulation gpu(device);
        const ImaginedProjection call(
            {.rows = rows, .head_size = head_size, .is_joined = rows % 2 == 1}, on(gpu));
        run_forward(call, gpu);
        run_backward(call.backward(), gpu);
      }
    }
  }
}

TEST(SimulatedHeads, ALargeProjectionIsTheNormTheAnglesAndOneGemm) {
  Simulation gpu(kH200Index);
  run_forward(ImaginedProjection({.rows = 16384}, on(gpu)), gpu);
  EXPECT_EQ(gpu.launches, 3);
  EXPECT_EQ(gpu.kernels.size(), 3);
}

TEST(SimulatedHeads, DecodingIsTwoKernels) {
  Simulation gpu(kH200Index);
  run_forward(ImaginedProjection({.rows = 8}, on(gpu)), gpu);
  EXPECT_EQ(gpu.launches, 2);
}

TEST(SimulatedHeads, TheBackwardPassIsOnePassAndItsSums) {
  Simulation gpu(kH200Index);
  HeadsBackwardArguments arguments = ImaginedProjection({.rows = 16384}, on(gpu)).backward();
  arguments.grad_bias.reset();
  run_backward(arguments, gpu);
  EXPECT_EQ(gpu.launches, 2);
}

}  // namespace
}  // namespace freenorm::detail
