// The host repeats no call of the driver or of cuBLASLt whose answer it has, and skips no other.
#include <gtest/gtest.h>

#include <functional>
#include <thread>
#include <vector>

#include "host/linear_norm/operation.h"
#include "host/runtime/cublaslt.h"
#include "random_calls.h"

namespace freenorm::detail {
namespace {

constexpr DType kDType = kBuiltDTypes.front();

// A new thread has no current context, and has remembered nothing.
void on_new_thread(const std::function<void()>& function) { std::thread(function).join(); }

Matrix matrix(Simulation& gpu, std::int64_t rows, std::int64_t columns) {
  return {gpu.allocate(rows * columns * 8), kDType, rows, columns};  // With room to spare.
}

LinearNormArguments fused_call(Simulation& gpu) {
  return {.x = matrix(gpu, 128, 128),
          .weight = matrix(gpu, 128, 128),
          .output = matrix(gpu, 128, 128),
          .request = {.path = Path::kOneTile}};
}

ProductArguments product_call(Simulation& gpu) {
  return {matrix(gpu, 64, 1152), matrix(gpu, 1152, 64), matrix(gpu, 64, 64)};
}

// Runs the product, and returns how often that asked the heuristic.
int heuristics_for(Simulation& gpu, const ProductArguments& arguments) {
  constexpr std::int64_t kBytes = 32 << 20;
  gpu.heuristics_asked = 0;
  EXPECT_TRUE(product(arguments, {gpu.allocate(kBytes), kBytes}, nullptr).ok());
  return gpu.heuristics_asked;
}

TEST(DriverCalls, ARepeatedCallSetsNoAttributeAndAsksNoHeuristic) {
  const auto expect_quiet = [](const SimulatedOperation& operation, int device, unsigned seed) {
    const auto run = [&](Simulation& gpu) {
      (void)(RandomCaller(gpu, seed).*operation.call)({8 << seed % 12, 512, 64 << seed % 8});
    };
    Simulation first(device);
    run(first);
    Simulation again(device);
    run(again);
    EXPECT_EQ(again.attributes_set, 0) << operation.name << ", seed " << seed;
    EXPECT_EQ(again.occupancy_queries, 0) << operation.name << ", seed " << seed;
    EXPECT_EQ(again.heuristics_asked, 0) << operation.name << ", seed " << seed;
    EXPECT_EQ(again.launches, first.launches);
  };
  for (unsigned seed = 0; seed < 48; ++seed) {
    for (const SimulatedOperation& operation : kMatrixOperations) {
      expect_quiet(operation, kH200Index, seed);
      expect_quiet(operation, kA100Index, seed);
    }
    for (const SimulatedOperation& operation : kAttentionOperations) {
      expect_quiet(operation, kH200Index, seed);
    }
  }
}

TEST(DriverCalls, PreparingAndLaunchingPlansOnce) {
  Simulation gpu(kH200Index);
  const LinearNormArguments arguments = fused_call(gpu);
  gpu.site.stream = Simulation::green_stream(kGreen64);
  launch(arguments, prepare(arguments, Purpose::kRun, gpu.site), {}, gpu.site);
  EXPECT_EQ(gpu.context_queries, 1);
  EXPECT_EQ(gpu.launches, 1);
}

// The simulation fails a launch without its attributes, and a tensor map without a context.
TEST(DriverCalls, ANewContextGetsItsAttributesAndANewThreadItsContext) {
  Simulation gpu(kH200Index);
  const auto attributes_set = [&] {
    gpu.attributes_set = 0;
    EXPECT_TRUE(linear_norm(fused_call(gpu), {}, gpu.site.stream).ok());
    return gpu.attributes_set;
  };
  attributes_set();
  gpu.reset_device();
  EXPECT_EQ(attributes_set(), 4);  // Two are of the kernel with which the facts are asked for.
  EXPECT_EQ(attributes_set(), 0);
  on_new_thread([&] { EXPECT_EQ(attributes_set(), 0); });
  // This stream has its context, whether or not the thread has one.
  gpu.site.stream = Simulation::green_stream(kGreen64);
  attributes_set();
  on_new_thread([&] { EXPECT_EQ(attributes_set(), 0); });
}

TEST(DriverCalls, AnyCallMayBeAThreadsFirstOnAStreamFromAnotherThread) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    for (const SimulatedOperation& operation : kMatrixOperations) {
      const auto launches = [&] {
        Simulation gpu(kH200Index);
        gpu.site.stream = Simulation::green_stream(kGreen64);
        (void)(RandomCaller(gpu, seed).*operation.call)({8 << seed % 12, 512, 64 << seed % 8});
        return gpu.launches;
      };
      const auto usual = launches();
      on_new_thread([&] { EXPECT_EQ(launches(), usual) << operation.name << ", seed " << seed; });
    }
  }
}

TEST(DriverCalls, TheHeuristicIsAskedAgainWhenAnyPartOfTheQuestionChanges) {
  const auto misalign = [](auto& view) { view.data = Simulation::current->allocate(1 << 20, 16); };
  const std::vector<std::function<void(ProductArguments&)>> changes{
      [](auto&) {},
      [&](auto& call) { misalign(call.left); },
      [&](auto& call) { misalign(call.right); },
      [&](auto& call) { misalign(call.output); },
      [](auto& call) { call.left.row_stride += 128; },
      [](auto& call) { call.left.rows = call.output.rows = 32; },
      [](auto& call) { call.left.columns = call.right.rows = 1024; },
      [](auto& call) { call.left = ConstMatrix{call.left.data, kDType, 1152, 64}.transposed(); },
      [](auto& call) { call.output.dtype = DType::kFloat32; }};
  on_new_thread([&] {
    for (const int device : {kH200Index, kA100Index}) {
      Simulation gpu(device);
      for (const int expected : {1, 0}) {
        for (const auto& change : changes) {
          ProductArguments arguments = product_call(gpu);
          change(arguments);
          EXPECT_EQ(heuristics_for(gpu, arguments), expected) << &change - changes.data();
        }
      }
    }
  });
}

TEST(DriverCalls, TheWorkspaceAndTheBiasArePartOfTheQuestion) {
  on_new_thread([] {
    Simulation gpu(kH200Index);
    const auto heuristics = [&](std::size_t bytes, const std::optional<ConstVector>& bias) {
      gpu.heuristics_asked = 0;
      multiply(matrix(gpu, 64, 64), matrix(gpu, 64, 64), bias, matrix(gpu, 64, 64),
               {gpu.allocate(1 << 20), bytes}, {});
      return gpu.heuristics_asked;
    };
    for (const int expected : {1, 0}) {
      EXPECT_EQ(heuristics(1024, {}), expected);
      EXPECT_EQ(heuristics(2048, {}), expected);
      EXPECT_EQ(heuristics(1024, ConstVector{gpu.allocate(128), kDType, 64}), expected);
    }
  });
}

}  // namespace
}  // namespace freenorm::detail
