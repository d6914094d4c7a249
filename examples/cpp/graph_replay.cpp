// A LayerNorm between two linear layers, fused with the first going forward and with the second
// going backward. Both calls are captured in one CUDA graph, which is replayed with new data.
#include <freenorm/freenorm.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <random>

#include "device.h"
#include "reference.h"

namespace {

constexpr int kRows = 16384;
constexpr int kInputs = 256;
constexpr int kWidth = 512;
constexpr int kOutputs = 384;
constexpr int kReplays = 3;
constexpr int kCheckedRowStride = 127;  // Odd, so that it reaches every row of a tile.
constexpr double kTolerance = 0.01;     // A few roundings to bf16, of up to 2^-8 each.
constexpr int kSkipped = 77;            // The exit code that Automake and Meson take for a skip.

struct Tensors {
  MirroredMatrix x{kRows, kInputs};
  MirroredMatrix first_weight{kWidth, kInputs};
  MirroredMatrix gain{1, kWidth};
  MirroredMatrix output{kRows, kWidth};

  // What the forward pass saves for the backward pass.
  MirroredMatrix normalized{kRows, kWidth};
  Owner<void> rstd = allocate(kRows * sizeof(float));

  MirroredMatrix second_weight{kOutputs, kWidth};
  MirroredMatrix grad_output{kRows, kOutputs};  // Of the second linear's result.
  MirroredMatrix grad_input{kRows, kWidth};     // Of the norm's input.

  [[nodiscard]] freenorm::Norm norm() const {
    return {.kind = freenorm::NormKind::kLayer,
            .weight = freenorm::ConstVector{gain.view().data, gain.view().dtype, kWidth}};
  }
};

void randomize(Tensors& tensors, std::mt19937& generator) {
  const auto fill = [&](MirroredMatrix& matrix, float low, float high) {
    std::uniform_real_distribution<float> distribution(low, high);
    matrix.fill([&] { return distribution(generator); });
  };
  fill(tensors.x, -1, 1);
  fill(tensors.first_weight, -0.25F, 0.25F);
  fill(tensors.gain, 0.5F, 1.5F);
  fill(tensors.second_weight, -0.25F, 0.25F);
  fill(tensors.grad_output, -1, 1);
}

bool matches_the_host(Tensors& tensors) {
  tensors.output.download();
  tensors.grad_input.download();
  double worst_forward = 0;
  double worst_backward = 0;
  for (int row = 0; row < kRows; row += kCheckedRowStride) {
    const reference::Results exact =
        reference::run(tensors.x.row(row), tensors.first_weight, tensors.gain.row(0),
                       tensors.norm().eps, tensors.second_weight, tensors.grad_output.row(row));
    const double forward = reference::relative_error(tensors.output.row(row), exact.output);
    const double backward =
        reference::relative_error(tensors.grad_input.row(row), exact.grad_input);
    if (!(forward <= kTolerance && backward <= kTolerance)) {  // A NaN fails too.
      std::printf("row %d is wrong: error %g forward, %g backward\n", row, forward, backward);
      return false;
    }
    worst_forward = std::max(worst_forward, forward);
    worst_backward = std::max(worst_backward, backward);
  }
  std::printf("worst error of a row: %.4f forward, %.4f backward\n", worst_forward, worst_backward);
  return true;
}

bool run() {
  Tensors tensors;
  const freenorm::Vector rstd{tensors.rstd.get(), freenorm::DType::kFloat32, kRows};
  const freenorm::LinearNormArguments forward{.x = tensors.x.view(),
                                              .weight = tensors.first_weight.view(),
                                              .norm = tensors.norm(),
                                              .output = tensors.output.view(),
                                              .normalized = tensors.normalized.view(),
                                              .rstd = rstd};
  const freenorm::LinearGradient second[] = {
      {.grad_output = tensors.grad_output.view(), .weight = tensors.second_weight.view()}};
  const freenorm::LinearNormBackwardArguments backward{.linears = second,
                                                       .normalized = tensors.normalized.view(),
                                                       .rstd = rstd,
                                                       .norm = tensors.norm(),
                                                       .grad_input = tensors.grad_input.view()};

  freenorm::Plan forward_plan;
  freenorm::Plan backward_plan;
  check(freenorm::plan_linear_norm(forward, forward_plan));
  check(freenorm::plan_linear_norm_backward(backward, backward_plan));
  std::printf("forward:  %s\n", forward_plan.kernel().c_str());
  std::printf("backward: %s\n", backward_plan.kernel().c_str());

  // Calls on one stream may share a workspace.
  const std::size_t bytes = std::max(forward_plan.workspace_bytes, backward_plan.workspace_bytes);
  const Owner<void> scratch = allocate(bytes);
  const freenorm::Workspace workspace{scratch.get(), bytes};
  const Graph graph([&](cudaStream_t stream) {
    check(freenorm::linear_norm(forward, workspace, stream));
    check(freenorm::linear_norm_backward(backward, workspace, stream));
  });

  std::mt19937 generator;  // NOLINT(bugprone-random-generator-seed): runs should repeat.
  for (int replay = 1; replay <= kReplays; ++replay) {
    randomize(tensors, generator);
    graph.replay();
    std::printf("replay %d: ", replay);
    if (!matches_the_host(tensors)) {
      return false;
    }
  }
  return true;
}

const char* why_no_gpu() {
  int major = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (error != cudaSuccess) {
    return cudaGetErrorString(error);
  }
  return major < 8 ? "this one is older" : nullptr;
}

}  // namespace

int main() {
  if (const char* reason = why_no_gpu()) {
    std::printf("Skipped: this example needs an Ampere or later GPU (%s).\n", reason);
    return kSkipped;
  }
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Failed: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
