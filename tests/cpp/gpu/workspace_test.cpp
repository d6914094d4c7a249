// A workspace may hold anything when a call starts, and the call still gives the same bits.
#include <gtest/gtest.h>

#include <cmath>
#include <optional>
#include <vector>

#include "../attention/attention_paths.h"
#include "../support/gpu_checks.h"
#include "../support/when.h"
#include "freenorm/freenorm.h"

namespace freenorm {
namespace {

using Results = std::vector<GuardedMatrix*>;

// With so few SMs, every queue has units to claim.
constexpr int kSms = 8;
constexpr int kM = 4100;
constexpr int kK = 200;

class AnyWorkspaceOnGpu : public OnHopper {
 protected:
  GuardedMatrix random(int rows, int columns, DType dtype = DType::kBFloat16) {
    GuardedMatrix matrix(rows, columns, 8, dtype);
    matrix.randomize(0.3F, random_);
    return matrix;
  }

  static GuardedMatrix ones(int size) {
    GuardedMatrix vector(1, size, 8, DType::kFloat32);
    vector.fill([](int, int) { return 1; });
    return vector;
  }

  // All calls of a test share the workspace. So the first run finds what the call before it left,
  // and the second what it has left itself.
  template <class Arguments>
  void check(const Entry<Arguments>& entry, const Arguments& arguments, const Results& results) {
    Plan plan;
    ASSERT_EQ(entry.plan(arguments, plan, nullptr).message, "");
    SCOPED_TRACE(plan.kernel());
    ASSERT_GT(plan.workspace_bytes, 0);
    ASSERT_LE(plan.workspace_bytes, kBytes);
    if (!workspace_) {
      workspace_ = poisoned(kBytes);
    }
    std::vector<std::vector<std::byte>> first;
    for (const std::optional<int> byte : {std::optional<int>(), {}, {0x00}, {0xFF}, {0x01}}) {
      SCOPED_TRACE(testing::Message() << "a workspace of " << byte.value_or(-1));
      if (byte) {
        ASSERT_EQ(cudaMemset(workspace_.get(), *byte, plan.workspace_bytes), cudaSuccess);
      }
      for (GuardedMatrix* result : results) {
        result->poison();
      }
      ASSERT_EQ(entry.run(arguments, {workspace_.get(), plan.workspace_bytes}, nullptr).message,
                "");
      std::vector<std::vector<std::byte>> bytes;
      for (GuardedMatrix* result : results) {
        result->download();
        bytes.push_back(result->bytes());
      }
      if (first.empty()) {
        first = bytes;
        ASSERT_NO_FATAL_FAILURE(expect_whole_and_finite(results));
      }
      ASSERT_TRUE(bytes == first);
    }
  }

  // The tokens of two heads attend to the keys of their sequence.
  void check_attention(int sequences, int tokens, int keys, const PlanRequest& request) {
    constexpr int kHeads = 2;
    constexpr int kColumns = kHeads * 128;
    const auto heads = [&](const GuardedMatrix& stored) {
      const Matrix view = stored.view();
      const std::int64_t length = view.rows / sequences;
      return Heads{view.data, view.dtype,      sequences,
                   length,    kHeads,          128,
                   128,       view.row_stride, length * view.row_stride};
    };
    const int rows = sequences * tokens;
    const GuardedMatrix q = random(rows, kColumns);
    const GuardedMatrix k = random(sequences * keys, kColumns);
    const GuardedMatrix v = random(sequences * keys, kColumns);
    GuardedMatrix output(rows, kColumns);
    GuardedMatrix normalized(rows, kColumns);
    GuardedMatrix pre_rstd(1, rows, 8, DType::kFloat32);
    GuardedMatrix post_rstd(1, rows, 8, DType::kFloat32);
    const bool has_norms = request.path != Path::kOneTile;
    const FlashNormAttentionArguments forward{
        .inputs = {heads(q), heads(k), heads(v)},
        .norms = {when(has_norms, Norm{}), when(has_norms, Norm{})},
        .output = heads(output),
        .normalized = when(has_norms, heads(normalized)),
        .pre_rstd = when(has_norms, pre_rstd.vector()),
        .post_rstd = when(has_norms, post_rstd.vector()),
        .request = request};
    ASSERT_NO_FATAL_FAILURE(
        check({plan_flash_norm_attention, flash_norm_attention}, forward,
              has_norms ? Results{&output, &normalized, &pre_rstd, &post_rstd} : Results{&output}));
    GuardedMatrix grad_q(rows, kColumns);
    GuardedMatrix grad_k(sequences * keys, kColumns);
    GuardedMatrix grad_v(sequences * keys, kColumns);
    GuardedMatrix grad_gain(1, kColumns, 8, DType::kFloat32);
    Results gradients{&grad_q, &grad_k, &grad_v};
    if (has_norms) {
      gradients.push_back(&grad_gain);
    }
    check<FlashNormAttentionBackwardArguments>(
        {plan_flash_norm_attention_backward, flash_norm_attention_backward},
        {.inputs = forward.inputs,
         .norms = forward.norms,
         .grad_output = heads(q),
         .normalized = forward.normalized,
         .pre_rstd = forward.pre_rstd,
         .post_rstd = forward.post_rstd,
         .gradients = {heads(grad_q), heads(grad_k), heads(grad_v)},
         .grad_pre_norm_weight = when(has_norms, grad_gain.vector()),
         .request = request},
        gradients);
  }

 private:
  static constexpr std::size_t kBytes = 64 << 20;

  static void expect_whole_and_finite(const Results& results) {
    for (const GuardedMatrix* result : results) {
      ASSERT_TRUE(result->margin_is_untouched());
      const Matrix shape = result->view();
      for (int row = 0; row < shape.rows; ++row) {
        ASSERT_TRUE(
            std::ranges::all_of(result->row(row), [](double x) { return std::isfinite(x); }))
            << "in row " << row;
      }
    }
  }

  DeviceMemory workspace_{nullptr, cudaFree};
};

TEST_F(AnyWorkspaceOnGpu, LinearNormInBothDirections) {
  for (const Path path : {Path::kOneTile, Path::kCluster, Path::kGlobal, Path::kUnfused}) {
    const int n = path == Path::kOneTile ? 120 : 264;
    const PlanRequest request{.path = path, .sm_count = kSms};
    const GuardedMatrix x = random(kM, kK);
    const GuardedMatrix weight = random(n, kK);
    GuardedMatrix output(kM, n);
    GuardedMatrix rstd(1, kM, 8, DType::kFloat32);
    ASSERT_NO_FATAL_FAILURE(check<LinearNormArguments>({plan_linear_norm, linear_norm},
                                                       {.x = x.view(),
                                                        .weight = weight.view(),
                                                        .output = output.view(),
                                                        .request = request,
                                                        .rstd = rstd.vector()},
                                                       {&output, &rstd}));
    const GuardedMatrix next_weight = random(kK, n);
    const LinearGradient next{x.view(), next_weight.view()};
    GuardedMatrix grad_input(kM, n);
    ASSERT_NO_FATAL_FAILURE(
        check<LinearNormBackwardArguments>({plan_linear_norm_backward, linear_norm_backward},
                                           {.linears = {&next, 1},
                                            .normalized = output.view(),
                                            .rstd = rstd.vector(),
                                            .grad_input = grad_input.view(),
                                            .request = request},
                                           {&grad_input}));
  }
}

TEST_F(AnyWorkspaceOnGpu, EachGemmOfAnMlp) {
  constexpr int kHidden = 264;
  constexpr Entry<NormLinearArguments> kNormLinear{plan_norm_linear, norm_linear};
  const GuardedMatrix x = random(kM, kK);
  const GuardedMatrix gain = ones(kK);
  const GuardedMatrix up_weight = random(kHidden, kK);
  const GuardedMatrix down_weight = random(kK, kHidden);
  GuardedMatrix hidden(kM, kHidden);
  GuardedMatrix output(kM, kK);
  GuardedMatrix grad(kM, kHidden);
  GuardedMatrix grad_bias(1, kHidden, 8, DType::kFloat32);
  const Linear up{.weight = up_weight.view(), .output = hidden.view()};
  const Linear down{.weight = down_weight.view(), .output = output.view()};
  for (const int cluster_size : {1, 2}) {
    const auto request = [&](Path path) { return PlanRequest{path, 128, 128, cluster_size, kSms}; };
    ASSERT_NO_FATAL_FAILURE(check(kNormLinear,
                                  {.x = x.view(),
                                   .norm = {.weight = gain.vector()},
                                   .linears = {&up, 1},
                                   .activation = Activation::kRelu,
                                   .request = request(Path::kLazy)},
                                  {&hidden}));
    ASSERT_NO_FATAL_FAILURE(check(kNormLinear,
                                  {.x = hidden.view(),
                                   .linears = {&down, 1},
                                   .request = request(Path::kUnfused),
                                   .skips_norm = true,
                                   .residual = x.view()},
                                  {&output}));
    ASSERT_NO_FATAL_FAILURE(check<LinearActivationBackwardArguments>(
        {plan_linear_activation_backward, linear_activation_backward},
        {.down = {x.view(), down_weight.view()},
         .activation = Activation::kRelu,
         .up = {hidden.view(), grad.view(), grad_bias.vector()},
         .request = request(Path::kOneTile)},
        {&grad, &grad_bias}));
  }
}

// These take no request, so it takes many rows to give each SM a second part.
TEST_F(AnyWorkspaceOnGpu, TheStreamingBackwardPasses) {
  constexpr int kRows = 17500;
  constexpr int kColumns = 1024;
  GuardedMatrix x(kRows, kColumns);
  x.fill([](int row, int column) { return (row * 7 + column * 13) % 31 / 16.0 - 1; });
  const GuardedMatrix gain = ones(kColumns);
  const GuardedMatrix rstd = ones(kRows);
  GuardedMatrix grad(kRows, kColumns);
  GuardedMatrix grad_gain(1, kColumns, 8, DType::kFloat32);
  ASSERT_NO_FATAL_FAILURE(
      check<NormalizeBackwardArguments>({plan_normalize_backward, normalize_backward},
                                        {.grad_output = x.view(),
                                         .x = x.view(),
                                         .rstd = rstd.vector(),
                                         .norm = {.weight = gain.vector()},
                                         .grad_input = grad.view(),
                                         .grad_norm_weight = grad_gain.vector()},
                                        {&grad, &grad_gain}));
  check<FoldBackwardArguments>({plan_fold_backward, fold_backward},
                               {.norm = {.weight = gain.vector()},
                                .weight = x.view(),
                                .grad_folded = x.view(),
                                .grad_weight = grad.view(),
                                .grad_norm_weight = grad_gain.vector()},
                               {&grad, &grad_gain});
}

TEST_F(AnyWorkspaceOnGpu, AttentionInBothDirections) {
  for (const PlanRequest& request :
       {PlanRequest{.path = Path::kOneTile, .sm_count = 4},
        PlanRequest{.path = Path::kCluster, .sm_count = 4},
        PlanRequest{.path = Path::kGlobal, .sm_count = 4},
        PlanRequest{.path = Path::kFused, .sm_count = 1}}) {  // The last runs its norms apart.
    ASSERT_NO_FATAL_FAILURE(check_attention(7, 1300, 40, request));
    ASSERT_NO_FATAL_FAILURE(check_attention(3, 300, 300, request));
  }
}

}  // namespace
}  // namespace freenorm
