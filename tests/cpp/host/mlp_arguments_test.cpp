// A gate, a residual and linear_activation_backward: invalid arguments are named, and valid ones
// are reduced to a problem.
#include <gtest/gtest.h>

#include <bit>
#include <functional>
#include <utility>
#include <vector>

#include "device/layout.h"
#include "host/activation_backward/operation.h"
#include "host/norm_linear/operation.h"
#include "imagined_operands.h"

namespace freenorm::detail {
namespace {

// Arguments that own their linears.
struct Call : NormLinearArguments {
  std::vector<Linear> layers{{.weight = matrix(24, 16), .output = matrix(5, 24)}};

  void save_preactivations() { layers[0].preactivation = layers[1].preactivation = matrix(5, 24); }
};

using Change = std::function<void(Call&)>;

NormLinearProblem validated_problem(Call& call, const Change& change) {
  call.x = matrix(5, 16);
  change(call);
  call.linears = call.layers;
  validate(call, Purpose::kRun);
  return problem_of(call);
}

NormLinearProblem gate_problem(const Change& change) {
  Call call;
  call.layers.push_back({.weight = matrix(24, 16)});
  call.activation = Activation::kSilu;
  call.is_gated = true;
  return validated_problem(call, change);
}

NormLinearProblem residual_problem(const Change& change) {
  Call call;
  call.skips_norm = true;
  call.residual = matrix(5, 24);
  return validated_problem(call, change);
}

// With all its matrices present, and both biases' gradients.
struct Backward : LinearActivationBackwardArguments {
  Projection gating{matrix(5, 24), matrix(5, 24), vector(24, DType::kFloat32)};
  bool is_gated = true;
};

using BackwardChange = std::function<void(Backward&)>;

ActivationBackwardProblem backward_problem(const BackwardChange& change,
                                           Purpose purpose = Purpose::kRun) {
  Backward call;
  call.down = {matrix(5, 16), matrix(16, 24)};
  call.up = {matrix(5, 24), matrix(5, 24), vector(24)};
  change(call);
  if (call.is_gated) {
    call.gate = call.gating;
  }
  validate(call, purpose);
  return problem_of(call);
}

TEST(ValidateGate, NamesTheArgumentAtFault) {
  const Mistakes<Call> mistakes{
      {"linears has 0 entries; expected 2, as is_gated is set", [](Call& c) { c.layers.clear(); }},
      {"linears has 1 entries", [](Call& c) { c.layers.pop_back(); }},
      {"linears has 3 entries", [](Call& c) { c.layers.push_back(c.layers[0]); }},
      {"linears[1].weight has 8 rows; expected 24", [](Call& c) { c.layers[1].weight.rows = 8; }},
      {"linears[1].weight has shape [24, 8]", [](Call& c) { c.layers[1].weight.columns = 8; }},
      {"linears[1].weight is fp16", [](Call& c) { c.layers[1].weight.dtype = DType::kFloat16; }},
      {"linears[1].bias has size 8", [](Call& c) { c.layers[1].bias = vector(8); }},
      {"linears[1].output is present", [](Call& c) { c.layers[1].output = matrix(5, 24); }},
      {"linears[0].output has shape [0, 0]", [](Call& c) { c.layers[0].output = {}; }},
      {"linears[1].preactivation is absent",
       [](Call& c) { c.layers[0].preactivation = matrix(5, 24); }},
      {"linears[1].preactivation has shape",
       [](Call& c) {
         c.save_preactivations();
         c.layers[1].preactivation = matrix(5, 8);
       }},
  };
  expect_complaints(gate_problem, mistakes);
}

TEST(GateProblem, SavesPreactivationsEvenWithNoActivation) {
  const NormLinearProblem problem = gate_problem([](Call& c) {
    c.save_preactivations();
    c.activation = Activation::kNone;
  });
  EXPECT_TRUE(problem.is_gated);
  EXPECT_TRUE(problem.saves_preactivations);
}

TEST(GateProblem, TheMissingOutputHindersNeitherOurKernelsNorCublas) {
  const NormLinearProblem problem = gate_problem([](Call& c) { c.layers[1].bias = vector(24); });
  EXPECT_STREQ(problem.unsupported_reason, nullptr);
  EXPECT_EQ(problem.second_pass, SecondPass::kNone);
  EXPECT_FALSE(problem.saves_preactivations);
}

TEST(GateProblem, AnAwkwardSecondLinearIsUnsupported) {
  const std::vector<Change> changes{
      [](Call& c) { c.layers[1].weight = matrix(16, 24).transposed(); },
      [](Call& c) { c.layers[1].weight.data = &memory[2]; },
      [](Call& c) { c.layers[1].bias = misaligned_vector(24); },
  };
  for (const Change& change : changes) {
    EXPECT_STRNE(gate_problem(change).unsupported_reason, nullptr);
  }
}

TEST(ValidateResidual, NamesTheArgumentAtFault) {
  constexpr const char* kMisplaced = "residual is present; expected it only with skips_norm";
  const Mistakes<Call> mistakes{
      {kMisplaced, [](Call& c) { c.skips_norm = false; }},
      {kMisplaced, [](Call& c) { c.activation = Activation::kRelu; }},
      {kMisplaced, [](Call& c) { c.layers.push_back(c.layers[0]); }},
      {"residual has shape [5, 16]; expected [5, 24]", [](Call& c) { c.residual = matrix(5, 16); }},
      {"residual has strides", [](Call& c) { c.residual = matrix(24, 5).transposed(); }},
      {"residual has null data", [](Call& c) { c.residual = {nullptr, DType::kFloat32, 5, 24}; }},
      {"residual starts at", [](Call& c) { c.residual = {&memory[2], DType::kFloat32, 5, 24}; }},
  };
  expect_complaints(residual_problem, mistakes);
}

TEST(ResidualProblem, OurKernelAndCublasEachTakeOnlySomeResiduals) {
  struct Case {
    Matrix residual;
    bool suits_our_kernel;
    SecondPass second_pass;
  };
  const std::vector<Case> cases{
      {matrix(5, 24), true, SecondPass::kNone},
      {matrix(5, 24, DType::kFloat32), true, SecondPass::kFromFp32},
      {matrix(5, 24, DType::kFloat16), false, SecondPass::kFromFp32},
      {{&memory[2], DType::kBFloat16, 5, 24}, false, SecondPass::kFromFp32},
      {{memory.data(), DType::kBFloat16, 5, 24, 28}, false, SecondPass::kFromFp32},
      {{memory.data(), DType::kBFloat16, 5, 24, 1 << 30}, true, SecondPass::kFromFp32},
  };
  for (const Case& each : cases) {
    const NormLinearProblem problem =
        residual_problem([&](Call& c) { c.residual = each.residual; });
    EXPECT_EQ(problem.unsupported_reason == nullptr, each.suits_our_kernel);
    EXPECT_EQ(problem.second_pass, each.second_pass);
  }
}

// cuBLASLt would leave the output unwritten.
TEST(ResidualProblem, WithAKOfZeroTheSecondPassAddsIt) {
  const NormLinearProblem problem = residual_problem([](Call& c) {
    c.x = matrix(5, 0);
    c.layers[0].weight = matrix(24, 0);
  });
  EXPECT_STRNE(problem.unsupported_reason, nullptr);
  EXPECT_EQ(problem.second_pass, SecondPass::kFromFp32);
}

TEST(ValidateLinearActivationBackward, NamesTheArgumentAtFault) {
  using B = Backward;
  const Mistakes<B> mistakes{
      {"down.weight is fp32", [](B& b) { b.down.weight.dtype = DType::kFloat32; }},
      {"down.weight has strides", [](B& b) { b.down.weight.row_stride = 0; }},
      {"down.weight has null data", [](B& b) { b.down.weight.data = nullptr; }},
      {"down.grad_output has shape [5, 8]; expected [5, 16]",
       [](B& b) { b.down.grad_output = matrix(5, 8); }},
      {"down.grad_output has shape [-1, 16]", [](B& b) { b.down.grad_output.rows = -1; }},
      {"down.grad_output is fp16", [](B& b) { b.down.grad_output.dtype = DType::kFloat16; }},
      {"activation is 99",
       [](B& b) { b.activation = std::bit_cast<Activation>(std::uint8_t{99}); }},
      {"up.preactivation has shape [6, 24]", [](B& b) { b.up.preactivation.rows = 6; }},
      {"up.preactivation is fp32", [](B& b) { b.up.preactivation.dtype = DType::kFloat32; }},
      {"up.grad has null data", [](B& b) { b.up.grad.data = nullptr; }},
      {"up.grad has strides", [](B& b) { b.up.grad.column_stride = 2; }},
      {"up.grad_bias has size 16", [](B& b) { b.up.grad_bias = vector(16); }},
      {"gate.preactivation has shape [0, 0]", [](B& b) { b.gating = {}; }},
      {"gate.grad is fp16", [](B& b) { b.gating.grad.dtype = DType::kFloat16; }},
      {"gate.grad_bias has size 16", [](B& b) { b.gating.grad_bias = vector(16); }},
  };
  expect_complaints([](const BackwardChange& change) { backward_problem(change); }, mistakes);
}

TEST(ValidateLinearActivationBackward, PlanningNeedsNoData) {
  EXPECT_NO_THROW(backward_problem([](Backward& b) { b.up.grad.data = nullptr; }, Purpose::kPlan));
}

TEST(ActivationBackwardProblem, IsAGemmWithTheWeightInEitherLayout) {
  for (const Matrix& weight : {matrix(16, 24), matrix(24, 16).transposed()}) {
    const NormLinearProblem gemm =
        backward_problem([&](Backward& b) { b.down.weight = weight; }).gemm;
    EXPECT_EQ(gemm.m, 5);
    EXPECT_EQ(gemm.k, 16);
    EXPECT_EQ(gemm.widths, std::vector<std::int64_t>{24});
    EXPECT_STREQ(gemm.unsupported_reason, nullptr);
  }
}

TEST(ActivationBackwardProblem, CountsTheBiasesThatWantGradients) {
  const std::vector<std::pair<int, BackwardChange>> cases{
      {2, [](Backward&) {}},
      {1, [](Backward& b) { b.is_gated = false; }},
      {1, [](Backward& b) { b.up.grad_bias.reset(); }},
      {0, [](Backward& b) { b.up.grad_bias = b.gating.grad_bias = std::nullopt; }},
  };
  for (const auto& [expected, change] : cases) {
    EXPECT_EQ(backward_problem(change).bias_gradients, expected);
  }
}

TEST(ActivationBackwardProblem, AnyAwkwardMatrixIsUnsupported) {
  const std::vector<BackwardChange> changes{
      [](Backward& b) { b.down = {matrix(5, 0), matrix(0, 24)}; },
      [](Backward& b) { b.down = {matrix(5, 12), matrix(12, 24)}; },
      [](Backward& b) { b.down.grad_output.row_stride = 20; },
      [](Backward& b) { b.down.weight.data = &memory[2]; },
      [](Backward& b) { b.up.preactivation.data = &memory[2]; },
      [](Backward& b) { b.up.grad.row_stride = 28; },
      [](Backward& b) { b.gating.preactivation.row_stride = 28; },
      [](Backward& b) { b.gating.grad.data = &memory[2]; },
  };
  for (const BackwardChange& change : changes) {
    EXPECT_STRNE(backward_problem(change).gemm.unsupported_reason, nullptr);
  }
}

TEST(ActivationBackwardProblem, OnlyTheGradientThatCublasWritesMustSuitIt) {
  const auto suits = [](const BackwardChange& change) {
    return backward_problem(change).gemm.suits_cublas;
  };
  EXPECT_FALSE(suits([](Backward& b) { b.up.grad.row_stride = kMaxCublasPadding; }));
  EXPECT_TRUE(suits([](Backward& b) { b.gating.grad.row_stride = kMaxCublasPadding; }));
}

}  // namespace
}  // namespace freenorm::detail
