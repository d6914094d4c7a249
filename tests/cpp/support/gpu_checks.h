// Runs an operation in a guarded workspace, and compares its outputs with fp64.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "expected.h"
#include "freenorm/plan.h"
#include "freenorm/status.h"
#include "on_gpu.h"

namespace freenorm {

// `expected_at(row, column)` gives an Expected, and is called for each element in order.
template <class ExpectedAt>
void expect_matrix(const char* name, GuardedMatrix& actual, ExpectedAt expected_at) {
  SCOPED_TRACE(name);
  actual.download();
  EXPECT_TRUE(actual.margin_is_untouched());
  const Matrix shape = actual.view();
  const double subnormal_error = shape.dtype == DType::kFloat16 ? 0x1p-25 : 0;
  for (int row = 0; row < shape.rows; ++row) {
    for (int column = 0; column < shape.columns; ++column) {
      const Expected expected = expected_at(row, column);
      if (expected.slack == kAnything.slack) {
        continue;
      }
      const double rounding =
          rounding_of(shape.dtype) * (std::abs(expected.value) + expected.slack);
      ASSERT_NEAR(actual(row, column), expected.value, expected.slack + rounding + subnormal_error)
          << "at " << row << ", " << column;
    }
  }
}

inline void expect_vector(const char* name, GuardedMatrix& actual,
                          const std::vector<Expected>& expected) {
  expect_matrix(name, actual, [&](int, int column) { return expected[column]; });
}

enum class Launch : bool { kDirectly, kInGraph };

// `enqueue(stream)` gives a Status. The second replay finds what the first left in the workspace.
template <class Enqueue>
void capture_and_replay(Enqueue enqueue, const std::function<void()>& between_replays = [] {}) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(enqueue(stream).message, "");
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiateWithFlags(&executable, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  between_replays();
  EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
}

// An operation's two functions.
template <class Arguments>
struct Entry {
  Status (*plan)(const Arguments&, Plan&, Stream);
  Status (*run)(const Arguments&, Workspace, Stream);

  // A request, where the operation takes one, names the very path that it expects, or any fused
  // one.
  void run_guarded(
      const Arguments& arguments, Launch launch = Launch::kDirectly,
      const std::function<void()>& between_replays = [] {}) const {
    Plan planned;
    ASSERT_EQ(plan(arguments, planned, nullptr).message, "");
    if constexpr (requires { arguments.request; }) {
      const Path path = arguments.request.path;
      ASSERT_TRUE(path == Path::kFused ? planned.fused() : planned.path == path)
          << planned.kernel();
    }
    std::vector<unsigned char> guard(4096);
    const DeviceMemory memory = poisoned(planned.workspace_bytes + guard.size());
    const auto enqueue = [&](Stream stream) {
      return run(arguments, {memory.get(), planned.workspace_bytes}, stream);
    };
    if (launch == Launch::kInGraph) {
      capture_and_replay(enqueue, between_replays);
    } else {
      ASSERT_EQ(enqueue(nullptr).message, "");
    }
    const std::byte* end = static_cast<std::byte*>(memory.get()) + planned.workspace_bytes;
    ASSERT_EQ(cudaMemcpy(guard.data(), end, guard.size(), cudaMemcpyDefault), cudaSuccess);
    EXPECT_EQ(guard, std::vector<unsigned char>(guard.size(), 0xFF));
  }
};

}  // namespace freenorm
