// activation_backward: invalid arguments are named, and only the biases' sums need a workspace.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <functional>

#include "../host/imagined_operands.h"
#include "host/activation_backward/operation.h"

namespace freenorm::detail {
namespace {

using Call = ActivationBackwardArguments;
using Change = std::function<void(Call&)>;

constexpr std::array<bool, 1> kFlags{};

Projection projection(std::int64_t m = 5, std::int64_t n = 24) {
  return {matrix(m, n), matrix(m, n), vector(n, DType::kFloat32)};
}

Call plain_call(std::int64_t m = 5, std::int64_t n = 24) {
  return {.grad_output = matrix(m, n), .activation = Activation::kRelu, .up = projection(m, n)};
}

Call masked_call() {
  Call call = plain_call();
  call.up.preactivation = {};
  call.is_cut = Mask{kFlags.data(), 5, 24};
  return call;
}

// Returns a function that validates a changed copy of `call`.
auto validator_of(const Call& call, Purpose purpose = Purpose::kRun) {
  return [=](const Change& change) {
    Call changed = call;
    change(changed);
    validate(changed, purpose);
  };
}

Change with_mask(const Mask& mask) {
  return [=](Call& call) { call.is_cut = mask; };
}

TEST(ValidateActivationBackward, NamesTheArgumentAtFault) {
  const Mistakes<Call> mistakes{
      {"grad_output is fp32", [](Call& c) { c.grad_output.dtype = DType::kFloat32; }},
      {"grad_output has shape [-1, 24]", [](Call& c) { c.grad_output.rows = -1; }},
      {"grad_output has strides", [](Call& c) { c.grad_output.row_stride = 0; }},
      {"grad_output has null data", [](Call& c) { c.grad_output.data = nullptr; }},
      {"activation is 99",
       [](Call& c) { c.activation = std::bit_cast<Activation>(std::uint8_t{99}); }},
      {"up.preactivation has shape [0, 0]", [](Call& c) { c.up.preactivation = {}; }},
      {"up.preactivation has null data", [](Call& c) { c.up.preactivation.data = nullptr; }},
      {"up.preactivation is fp16; expected bf16 like grad_output",
       [](Call& c) { c.up.preactivation.dtype = DType::kFloat16; }},
      {"up.grad has shape [5, 16]; expected [5, 24]", [](Call& c) { c.up.grad = matrix(5, 16); }},
      {"up.grad is fp32", [](Call& c) { c.up.grad.dtype = DType::kFloat32; }},
      {"up.grad_bias has size 16", [](Call& c) { c.up.grad_bias = vector(16); }},
      {"gate.preactivation has shape [6, 24]", [](Call& c) { c.gate = projection(6); }},
  };
  expect_complaints(validator_of(plain_call()), mistakes);
}

TEST(ValidateActivationBackward, NamesWhatIsWrongWithAMask) {
  constexpr const char* kMisplaced = "is_cut is present; expected it only with kRelu";
  const Mistakes<Call> mistakes{
      {kMisplaced, [](Call& c) { c.activation = Activation::kRelu2; }},
      {kMisplaced, [](Call& c) { c.activation = Activation::kNone; }},
      {kMisplaced, [](Call& c) { c.gate = projection(); }},
      {"up.preactivation is present", [](Call& c) { c.up = projection(); }},
      {"is_cut has shape [24, 5]; expected [5, 24]", with_mask({kFlags.data(), 24, 5})},
      {"is_cut has a row stride of 16", with_mask({kFlags.data(), 5, 24, 16})},
      {"is_cut has null data", with_mask({nullptr, 5, 24})},
      {"up.grad has null data", [](Call& c) { c.up.grad.data = nullptr; }},
  };
  expect_complaints(validator_of(masked_call()), mistakes);
}

TEST(ValidateActivationBackward, TakesAGateOrAMaskWithAnyPadding) {
  EXPECT_NO_THROW(validator_of(plain_call())([](Call& c) { c.gate = projection(); }));
  EXPECT_NO_THROW(validator_of(masked_call())(with_mask({kFlags.data(), 5, 24, 27})));
  EXPECT_NO_THROW(
      validator_of(masked_call())([](Call& c) { c.activation = Activation::kLeakyRelu; }));
  EXPECT_NO_THROW(validator_of(masked_call(), Purpose::kPlan)(with_mask({nullptr, 5, 24})));
}

TEST(ActivationBackwardPlan, HasAWorkspaceOnlyForTheBiases) {
  const auto bytes_of = [](const Call& call) {
    return choose_without_gemm(problem_of(call)).plan.workspace_bytes;
  };
  Call call = plain_call(64, 1021);
  EXPECT_EQ(bytes_of(call), 64 * 1024 * 4);
  call.gate = projection(64, 1021);
  EXPECT_EQ(bytes_of(call), 2 * 64 * 1024 * 4);
  call.up.grad_bias = std::nullopt;
  EXPECT_EQ(bytes_of(call), 64 * 1024 * 4);
  call.gate = std::nullopt;
  EXPECT_EQ(bytes_of(call), 0);
  EXPECT_EQ(bytes_of(plain_call(0, 1024)), 0);
  EXPECT_EQ(bytes_of(plain_call(1 << 24, 1024)), 8 << 20);
}

}  // namespace
}  // namespace freenorm::detail
