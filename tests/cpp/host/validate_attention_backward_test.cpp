// Invalid arguments of attention's backward pass are named, and unusual valid ones pass.
#include <gtest/gtest.h>

#include <cmath>

#include "attention_arguments.h"
#include "attention_verdicts.h"

namespace freenorm::detail {
namespace {

using Call = FlashNormAttentionBackwardArguments;

// Like q with 50 tokens, and like k with 20.
Heads heads(std::int64_t tokens, DType dtype = DType::kBFloat16, void* data = memory.data()) {
  return {data, dtype, 3, tokens, 2, 128};
}

Heads with_batch_stride(Heads view, std::int64_t stride) {
  view.batch_stride = stride;
  return view;
}

TEST(ValidateAttentionBackward, ChecksTheInputsAndNormsAsTheForwardPassDoes) {
  const Mistakes<Call> mistakes{
      {"q has null data", [](Call& c) { c.inputs.q.data = nullptr; }},
      {"k is fp16; expected bf16 like q", [](Call& c) { c.inputs.k.dtype = DType::kFloat16; }},
      {"v has shape [3, 21, 2, 128]", [](Call& c) { c.inputs.v.tokens = 21; }},
      {"q_offsets has size 0", [](Call& c) { c.inputs.q_offsets = Offsets{}; }},
      {"activation is 8", [](Call& c) { c.inputs.activation = Activation{8}; }},
      {"scale is nan", [](Call& c) { c.inputs.scale = NAN; }},
      {"pre_norm.eps is -1", [](Call& c) { c.norms.pre_norm = Norm{.eps = -1}; }},
      {"post_norm.kind is kLayer", [](Call& c) { c.norms.post_norm = Norm{NormKind::kLayer}; }}};
  expect_named(attention_backward_arguments({.is_varlen = true}), mistakes);
}

TEST(ValidateAttentionBackward, NamesWhatIsWrongWithTheOutputsGradient) {
  const Mistakes<Call> mistakes{
      {"grad_output has shape [3, 49, 2, 128]; expected [3, 50, 2, 128]",
       [](Call& c) { c.grad_output.tokens = 49; }},
      {"grad_output has null data", [](Call& c) { c.grad_output.data = nullptr; }},
      {"grad_output starts at", [](Call& c) { c.grad_output.data = &memory[1]; }},
      {"grad_output is fp32", [](Call& c) { c.grad_output.dtype = DType::kFloat32; }},
      {"grad_output is fp16; expected bf16 like q",
       [](Call& c) { c.grad_output.dtype = DType::kFloat16; }},
      {"grad_output has strides (12800, -256, 128, 1); expected none that is negative",
       [](Call& c) { c.grad_output.token_stride = -256; }}};
  expect_named(attention_backward_arguments({}), mistakes);
}

TEST(ValidateAttentionBackward, NamesTheSavedTensorAtFault) {
  using enum DType;
  const Mistakes<Call> mistakes{
      {"normalized has shape [3, 49, 2, 128]; expected [3, 50, 2, 128]",
       [](Call& c) { c.normalized = heads(49); }},
      {"normalized is fp16", [](Call& c) { c.normalized = heads(50, kFloat16); }},
      {"normalized has null data", [](Call& c) { c.normalized = heads(50, kBFloat16, nullptr); }},
      {"pre_mean has size 50; expected 150", [](Call& c) { c.pre_mean = vector(50, kFloat32); }},
      {"pre_mean is bf16; expected fp32", [](Call& c) { c.pre_mean = vector(150); }},
      {"pre_rstd has size 151", [](Call& c) { c.pre_rstd = vector(151, kFloat32); }},
      {"pre_rstd starts at", [](Call& c) { c.pre_rstd = Vector{&memory[2], kFloat32, 150}; }},
      {"post_rstd is fp16; expected fp32", [](Call& c) { c.post_rstd = vector(150, kFloat16); }},
      {"post_rstd has null data", [](Call& c) { c.post_rstd = Vector{nullptr, kFloat32, 150}; }}};
  expect_named(attention_backward_arguments({}), mistakes);
}

TEST(ValidateAttentionBackward, NeedsWhatEachNormSaved) {
  const Mistakes<Call> mistakes{
      {"normalized is absent; expected it, with post_norm", [](Call& c) { c.normalized.reset(); }},
      {"post_rstd is absent; expected it, with post_norm", [](Call& c) { c.post_rstd.reset(); }},
      {"pre_mean is absent; expected it, with pre_norm", [](Call& c) { c.pre_mean.reset(); }},
      {"pre_rstd is absent; expected it, with pre_norm", [](Call& c) { c.pre_rstd.reset(); }}};
  expect_named(attention_backward_arguments({}), mistakes);
}

TEST(ValidateAttentionBackward, NeedsWhatSoftmaxSavedAndOnlyWithIt) {
  const Mistakes<Call> mistakes{
      {"attended is absent; expected it, with softmax", [](Call& c) { c.attended.reset(); }},
      {"log_sums is absent; expected it, with softmax", [](Call& c) { c.log_sums.reset(); }},
      {"attended has shape [3, 49, 2, 128]", [](Call& c) { c.attended = heads(49); }},
      {"log_sums has size 150; expected 300", [](Call& c) { c.log_sums = c.pre_rstd; }},
      {"attended is present; expected it only with softmax",
       [](Call& c) { c.inputs.softmax = false; }}};
  expect_named(attention_backward_arguments({.softmax = true}), mistakes);
}

TEST(ValidateAttentionBackward, NeedsGradientsLikeGroupedAndVarlenKeys) {
  expect_named(attention_backward_arguments({.group = 2, .has_packed_keys = true}),
               {{"gradients.k has shape [3, 20, 2, 128]; expected [1, 20, 1, 128]",
                 [](Call& c) { c.gradients.k = heads(20); }}});
}

TEST(ValidateAttentionBackward, TakesRmsNormWithOrWithoutAMean) {
  Call call = attention_backward_arguments({});
  call.norms.pre_norm = Norm{NormKind::kRms};
  EXPECT_EQ(complaint_about(call), "");
  call.pre_mean.reset();
  expect_named(call, {{"pre_mean is bf16", [](Call& c) { c.pre_mean = vector(150); }},
                      {"pre_rstd is absent", [](Call& c) { c.pre_rstd.reset(); }}});
}

TEST(ValidateAttentionBackward, TakesNothingOfAnAbsentPreNorm) {
  Call call = attention_backward_arguments({});
  remove_pre_norm(call);
  expect_named(call, {{"pre_mean is present; expected it only with pre_norm",
                       [](Call& c) { c.pre_mean = c.post_rstd; }},
                      {"pre_rstd is present; expected it only with pre_norm",
                       [](Call& c) { c.pre_rstd = c.post_rstd; }},
                      {"grad_pre_norm_weight is present; expected it only with pre_norm",
                       [](Call& c) { c.grad_pre_norm_weight = vector(256); }},
                      {"grad_pre_norm_bias is present; expected it only with pre_norm",
                       [](Call& c) { c.grad_pre_norm_bias = vector(256); }}});
}

TEST(ValidateAttentionBackward, TakesNothingOfAnAbsentPostNorm) {
  Call call = attention_backward_arguments({});
  remove_post_norm(call);
  expect_named(call, {{"normalized is present; expected it only with post_norm",
                       [](Call& c) { c.normalized = c.inputs.q; }},
                      {"post_rstd is present; expected it only with post_norm",
                       [](Call& c) { c.post_rstd = c.pre_rstd; }},
                      {"grad_post_norm_weight is present; expected it only with post_norm",
                       [](Call& c) { c.grad_post_norm_weight = vector(256); }}});
}

TEST(ValidateAttentionBackward, NamesTheGradientAtFault) {
  using enum DType;
  const Mistakes<Call> mistakes{
      {"gradients.q has shape [3, 20, 2, 128]; expected [3, 50, 2, 128]",
       [](Call& c) { c.gradients.q = heads(20); }},
      {"gradients.q is fp32", [](Call& c) { c.gradients.q = heads(50, kFloat32); }},
      {"gradients.q has strides (12792, 256, 128, 1); expected elements that do not overlap",
       [](Call& c) { c.gradients.q = with_batch_stride(heads(50), 12792); }},
      {"gradients.k has shape [3, 50, 2, 128]; expected [3, 20, 2, 128]",
       [](Call& c) { c.gradients.k = heads(50); }},
      {"gradients.k has null data", [](Call& c) { c.gradients.k = heads(20, kBFloat16, nullptr); }},
      {"gradients.k has strides (0, 256, 128, 1); expected elements that do not overlap",
       [](Call& c) { c.gradients.k = with_batch_stride(heads(20), 0); }},
      {"gradients.v has shape [3, 21, 2, 128]", [](Call& c) { c.gradients.v = heads(21); }},
      {"gradients.v is fp16", [](Call& c) { c.gradients.v = heads(20, kFloat16); }},
      {"gradients.v starts at", [](Call& c) { c.gradients.v = heads(20, kBFloat16, &memory[1]); }},
      {"gradients.v has strides (-8, 256, 128, 1); expected none that is negative",
       [](Call& c) { c.gradients.v = with_batch_stride(heads(20), -8); }},
      {"grad_pre_norm_weight has size 128; expected 256",
       [](Call& c) { c.grad_pre_norm_weight = vector(128); }},
      {"grad_pre_norm_bias has null data",
       [](Call& c) { c.grad_pre_norm_bias = Vector{nullptr, kFloat32, 256}; }},
      {"grad_post_norm_weight has an unknown dtype",
       [](Call& c) { c.grad_post_norm_weight = vector(256, DType{3}); }}};
  expect_named(attention_backward_arguments({}), mistakes);
}

TEST(ValidateAttentionBackward, TakesInputsThatRepeatTheirElements) {
  Call call = attention_backward_arguments({});
  call.grad_output.batch_stride = call.grad_output.token_stride = call.grad_output.head_stride = 0;
  call.inputs.k.batch_stride = 0;
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttentionBackward, NeedsNoGradientAndNoParameterForOne) {
  Call call = attention_backward_arguments({});
  call.norms = {};
  EXPECT_EQ(complaint_about(call), "");
  call.gradients = {};
  call.grad_pre_norm_weight = call.grad_pre_norm_bias = call.grad_post_norm_weight = std::nullopt;
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttentionBackward, NeedsNoDataToPlanOrForEmptyTensors) {
  for (const bool is_varlen : {false, true}) {
    Call call = attention_backward_arguments({.is_varlen = is_varlen});
    forget_data(call);
    EXPECT_EQ(complaint_about(call, Purpose::kPlan), "");
  }
  Call empty = attention_backward_arguments({.sequences = 0});
  forget_data(empty);
  EXPECT_EQ(complaint_about(empty), "");
}

}  // namespace
}  // namespace freenorm::detail
