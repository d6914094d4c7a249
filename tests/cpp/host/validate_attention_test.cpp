// Invalid arguments of the attention operations are named, and unusual valid ones pass.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "attention_arguments.h"
#include "attention_verdicts.h"

namespace freenorm::detail {
namespace {

using Call = FlashNormAttentionArguments;

constexpr AttentionExtents kPacked{.is_varlen = true};

TEST(ValidateAttention, NamesTheInputAtFault) {
  const Mistakes<Call> mistakes{
      {"q has null data", [](Call& c) { c.inputs.q.data = nullptr; }},
      {"q starts at", [](Call& c) { c.inputs.q.data = &memory[1]; }},
      {"q is fp32", [](Call& c) { c.inputs.q.dtype = DType::kFloat32; }},
      {"q has shape [3, -1, 2, 128]; expected extents", [](Call& c) { c.inputs.q.tokens = -1; }},
      {"q has shape [3, 1073741824, 2, 128]; expected extents, and tokens in all, from 0 to",
       [](Call& c) { c.inputs.q.tokens = 1 << 30; }},
      {"q has shape [4611686018427387904, 50, 2, 128]; expected extents",
       [](Call& c) { c.inputs.q.batch = std::int64_t{1} << 62; }},
      {"q has strides (12800, -256, 128, 1); expected none that is negative, or that spans 2^60 "
       "elements",
       [](Call& c) { c.inputs.q.token_stride = -256; }},
      {"q has strides (576460752303423488, 256, 128, 1); expected none",
       [](Call& c) { c.inputs.q.batch_stride = std::int64_t{1} << 59; }},
      {"k has shape [4, 20, 2, 128]; expected [3, 20, 2, 128]",
       [](Call& c) { c.inputs.k.batch = 4; }},
      {"k has shape [3, 20, 3, 128]; expected [3, 20, 2, 128]",
       [](Call& c) { c.inputs.k.heads = 3; }},
      {"k has shape [3, 20, 2, 64]", [](Call& c) { c.inputs.k.head_size = 64; }},
      {"k has null data", [](Call& c) { c.inputs.k.data = nullptr; }},
      {"k is fp16; expected bf16 like q", [](Call& c) { c.inputs.k.dtype = DType::kFloat16; }},
      {"v has shape [3, 21, 2, 128]; expected [3, 20, 2, 128]",
       [](Call& c) { c.inputs.v.tokens = 21; }},
      {"v has strides", [](Call& c) { c.inputs.v.batch_stride = -8; }},
      {"v is fp16", [](Call& c) { c.inputs.v.dtype = DType::kFloat16; }},
      {"activation is 8", [](Call& c) { c.inputs.activation = Activation{8}; }},
      {"scale is inf; expected a finite number", [](Call& c) { c.inputs.scale = INFINITY; }},
      {"scale is nan", [](Call& c) { c.inputs.scale = NAN; }}};
  expect_named(attention_arguments({}), mistakes);
}

TEST(ValidateAttention, NamesWhatIsWrongWithVarlenSequences) {
  const auto offsets = [](const void* data, IndexType type, std::int64_t size) {
    return [=](Call& c) { c.inputs.q_offsets = Offsets{data, type, size}; };
  };
  using enum IndexType;
  const Mistakes<Call> mistakes{
      {"q has shape [3, 50, 2, 128]; expected [1, 50, 2, 128]",
       [](Call& c) { c.inputs.q.batch = 3; }},
      {"q_offsets.type is 2", offsets(memory.data(), IndexType{2}, 4)},
      {"q_offsets has size 0; expected at least 1", offsets(memory.data(), kInt32, 0)},
      {"q_offsets has null data", offsets(nullptr, kInt32, 4)},
      {"q_offsets has null data", offsets(nullptr, kInt32, 1)},
      {"q_offsets starts at", offsets(&memory[2], kInt32, 4)},
      {"q_offsets starts at", offsets(&memory[4], kInt64, 4)},
      {"k has shape [3, 20, 2, 128]; expected [2, 20, 2, 128]", offsets(memory.data(), kInt64, 3)}};
  expect_named(attention_arguments(kPacked), mistakes);
}

TEST(ValidateAttention, NamesWhatIsWrongWithVarlenKeys) {
  const auto offsets = [](const void* data, IndexType type, std::int64_t size) {
    return [=](Call& c) { c.inputs.k_offsets = Offsets{data, type, size}; };
  };
  using enum IndexType;
  const Mistakes<Call> mistakes{
      {"k_offsets has size 5; expected 4", offsets(memory.data(), kInt32, 5)},
      {"k_offsets has size 0; expected at least 1", offsets(memory.data(), kInt32, 0)},
      {"k_offsets.type is 2", offsets(memory.data(), IndexType{2}, 4)},
      {"k_offsets has null data", offsets(nullptr, kInt32, 4)},
      {"k_offsets starts at", offsets(&memory[4], kInt64, 4)},
      {"k has shape [3, 20, 2, 128]; expected [1, 20, 2, 128]",
       [](Call& c) { c.inputs.k.batch = 3; }}};
  for (const bool is_varlen : {false, true}) {
    expect_named(attention_arguments({.is_varlen = is_varlen, .has_packed_keys = true}), mistakes);
  }
}

TEST(ValidateAttention, NeedsHeadsOfKThatDivideThoseOfQ) {
  const Mistakes<Call> mistakes{
      {"k has shape [3, 20, 4, 128]", [](Call& c) { c.inputs.k.heads = 4; }},
      {"k has shape [3, 20, 0, 128]", [](Call& c) { c.inputs.k.heads = 0; }},
      {"k has shape [3, 20, 12, 128]", [](Call& c) { c.inputs.k.heads = 12; }},
      {"v has shape [3, 20, 6, 128]; expected [3, 20, 2, 128]",
       [](Call& c) { c.inputs.v.heads = 6; }}};
  expect_named(attention_arguments({.heads = 6, .group = 3}), mistakes);
}

TEST(ValidateAttention, TakesAWindowOfAnySidesFromMinusOne) {
  Call call = attention_arguments({});
  call.inputs.window = {0, INT64_MAX};
  expect_named(call, {{"window is (-2, 0); expected sides of -1 (unbounded) or more",
                       [](Call& c) { c.inputs.window = {-2, 0}; }},
                      {"window is (-1, -7)", [](Call& c) { c.inputs.window = {.right = -7}; }}});
}

TEST(ValidateAttention, NamesWhatIsWrongWithSoftmax) {
  const Mistakes<Call> mistakes{
      {"activation is", [](Call& c) { c.inputs.activation = Activation::kGeluTanh; }},
      {"attended has shape [0, 0, 0, 0]; expected [3, 50, 2, 128]",
       [](Call& c) { c.attended = Heads{}; }},
      {"log_sums has size 150; expected 300", [](Call& c) { c.log_sums = c.pre_rstd; }},
      {"log_sums is bf16; expected fp32", [](Call& c) { c.log_sums = vector(300); }},
      {"attended is present; expected it only with softmax",
       [](Call& c) { c.inputs.softmax = false; }},
      {"log_sums is present; expected it only with softmax", [](Call& c) {
         c.inputs.softmax = false;
         c.attended.reset();
       }}};
  Call call = attention_arguments({.softmax = true});
  expect_named(call, mistakes);
  call.attended.reset();
  call.log_sums.reset();
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttention, NamesWhatIsWrongWithAReducedMask) {
  const auto mask = [](const MaskShape& shape, const void* data = memory.data()) {
    return [=](Call& c) { c.inputs.mask = ReducedMask{data, shape}; };
  };
  const Mistakes<Call> mistakes{
      {"mask has shape [2, 2, 50, 20]; expected [3, 2, 50, 20], where all but the last size may be "
       "1",
       mask({2, 2, 50, 20})},
      {"mask has shape [3, 4, 50, 20]; expected [3, 2, 50, 20]", mask({3, 4, 50, 20})},
      {"mask has shape [3, 2, 49, 20]; expected [3, 2, 50, 20]", mask({3, 2, 49, 20})},
      {"mask has shape [3, 2, 50, 1]; expected [3, 2, 50, 20]", mask({3, 2, 50, 1})},
      {"mask has shape [3, 2, -1, 20]; expected extents from 0 to", mask({3, 2, -1, 20})},
      {"mask has null data", mask({.keys = 20}, nullptr)},
      {"mask starts at", mask({.keys = 20}, &memory[8])}};
  // With GQA, a mask has the heads of q.
  Call call = attention_arguments({.group = 2});
  for (const MaskShape& shape : {MaskShape{3, 2, 50, 20}, MaskShape{.keys = 20}}) {
    mask(shape)(call);
    expect_named(call, mistakes);
  }
  mask({.keys = 20}, nullptr)(call);
  EXPECT_EQ(complaint_about(call, Purpose::kPlan), "");
  for (const AttentionExtents& extents : {kPacked, AttentionExtents{.has_packed_keys = true}}) {
    expect_named(attention_arguments(extents),
                 {{"mask is present; expected none, with offsets", mask({.keys = 20})}});
  }
}

TEST(ValidateAttention, NamesWhatIsWrongWithAMaskToReduce) {
  const auto complaint = [](const AttentionMask& mask, const void* reduced = memory.data()) {
    return status_of([&] { validate(mask, reduced); });
  };
  const auto expect_start = [](const char* start, const Status& status) {
    EXPECT_EQ(status.code, StatusCode::kInvalidArgument) << start;
    EXPECT_TRUE(status.message.starts_with(start)) << status.message << " lacks " << start;
  };
  const bool element = true;
  const MaskShape shape{3, 2, 50, 20};
  EXPECT_EQ(complaint({&element, shape}).message, "");
  EXPECT_EQ(complaint({&element, shape, 0, 0, 0, 0}).message, "");
  EXPECT_EQ(complaint({nullptr, {.keys = 0}}, nullptr).message, "");
  expect_start("mask has null data", complaint({nullptr, shape}));
  expect_start("reduced has null data", complaint({&element, shape}, nullptr));
  expect_start("reduced starts at", complaint({&element, shape}, &memory[8]));
  expect_start("mask has shape [-3, 2, 50, 20]; expected extents from 0 to",
               complaint({&element, {-3, 2, 50, 20}}));
  expect_start("mask has shape [1, 1, 1, 1073741824]; expected extents from 0 to",
               complaint({&element, {.keys = 1 << 30}}));
  expect_start("mask has shape [1, 1, 8388608, 8388608]; expected fewer than 2^31 blocks",
               complaint({&element, {1, 1, 1 << 23, 1 << 23}}));
  expect_start("mask has strides (0, 0, 20, -1); expected none that is negative",
               complaint({&element, shape, -1, 20, 0, 0}));
  expect_start("mask has strides (576460752303423488, 0, 20, 1)",
               complaint({&element, shape, 1, 20, 0, std::int64_t{1} << 59}));
}

TEST(ValidateAttention, NamesWhatIsWrongWithDropout) {
  const std::uint64_t seed = 0;
  const auto* misaligned = reinterpret_cast<const std::uint64_t*>(&memory[4]);
  const Mistakes<Call> mistakes{
      {"dropout.rate is -0.5; expected 0 to 1", [](Call& c) { c.inputs.dropout.rate = -0.5F; }},
      {"dropout.rate is 1.5", [](Call& c) { c.inputs.dropout.rate = 1.5F; }},
      {"dropout.rate is nan", [](Call& c) { c.inputs.dropout.rate = NAN; }},
      {"dropout.seed has null data", [](Call& c) { c.inputs.dropout.seed = nullptr; }},
      {"dropout.seed starts at", [&](Call& c) { c.inputs.dropout.seed = misaligned; }}};
  Call call = attention_arguments({});
  call.inputs.dropout = {1, &seed};
  expect_named(call, mistakes);
  call.inputs.dropout.seed = nullptr;
  EXPECT_EQ(complaint_about(call, Purpose::kPlan), "");
}

TEST(ValidateAttention, NamesTheNormAtFault) {
  const auto pre = [](const Norm& norm) { return [=](Call& c) { c.norms.pre_norm = norm; }; };
  const auto post = [](const Norm& norm) { return [=](Call& c) { c.norms.post_norm = norm; }; };
  const Mistakes<Call> mistakes{
      {"pre_norm.kind is 2", pre({.kind = NormKind{2}})},
      {"pre_norm.eps is -1", pre({.eps = -1})},
      {"pre_norm.weight has size 128; expected 256", pre({.weight = vector(128)})},
      {"pre_norm.bias has size 128; expected 256", pre({.bias = vector(128)})},
      {"post_norm.eps is inf", post({.eps = INFINITY})},
      {"post_norm.weight has size 128; expected 256", post({.weight = vector(128)})},
      {"post_norm.kind is kLayer; expected kRms", post({.kind = NormKind::kLayer})},
      {"post_norm.bias is present; expected none", post({.bias = vector(256)})}};
  expect_named(attention_arguments({}), mistakes);
}

TEST(ValidateAttention, NamesTheResultAtFault) {
  const Mistakes<Call> mistakes{
      {"output has shape [3, 49, 2, 128]; expected [3, 50, 2, 128]",
       [](Call& c) { c.output.tokens = 49; }},
      {"output has null data", [](Call& c) { c.output.data = nullptr; }},
      {"output is fp16", [](Call& c) { c.output.dtype = DType::kFloat16; }},
      {"output has strides (12800, 256, 120, 1); expected elements that do not overlap",
       [](Call& c) { c.output.head_stride = 120; }},
      {"output has strides (12800, 128, 128, 1)", [](Call& c) { c.output.token_stride = 128; }},
      {"output has strides (12792, 256, 128, 1)", [](Call& c) { c.output.batch_stride -= 8; }},
      {"output has strides (0, 256, 128, 1)", [](Call& c) { c.output.batch_stride = 0; }},
      {"normalized has shape [0, 0, 0, 0]", [](Call& c) { c.normalized = Heads{}; }},
      {"pre_mean has size 50; expected 150",
       [](Call& c) { c.pre_mean = vector(50, DType::kFloat32); }},
      {"pre_rstd is bf16; expected fp32", [](Call& c) { c.pre_rstd = vector(150); }},
      {"post_rstd has null data",
       [](Call& c) { c.post_rstd = Vector{nullptr, DType::kFloat32, 150}; }}};
  expect_named(attention_arguments({}), mistakes);
}

TEST(ValidateAttention, SavesNothingOfAnAbsentNorm) {
  const Mistakes<Call> mistakes{
      {"normalized is present; expected it only with post_norm",
       [](Call& c) { c.norms.post_norm.reset(); }},
      {"post_rstd is present; expected it only with post_norm",
       [](Call& c) {
         c.norms.post_norm.reset();
         c.normalized.reset();
       }},
      {"pre_mean is present; expected it only with pre_norm",
       [](Call& c) { c.norms.pre_norm.reset(); }},
      {"pre_rstd is present; expected it only with pre_norm", [](Call& c) {
         c.norms.pre_norm.reset();
         c.pre_mean.reset();
       }}};
  expect_named(attention_arguments({}), mistakes);
}

TEST(ValidateAttention, TakesAnyLayoutWhoseResultsDoNotOverlap) {
  Call call = attention_arguments({});
  call.inputs.q.token_stride = 768;
  call.inputs.q.batch_stride = call.inputs.k.batch_stride = 0;
  call.inputs.v.head_stride = 0;
  call.output.token_stride = 128;
  call.output.head_stride = 6400;
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttention, IgnoresTheStrideOfADimensionOfOne) {
  Call call = attention_arguments({.sequences = 1, .heads = 1});
  call.inputs.q.batch_stride = call.output.batch_stride = -3;
  call.inputs.q.head_stride = call.output.head_stride = 0;
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttention, LeavesTheKernelsLimitsToThePlanner) {
  Call call = attention_arguments({.heads = 40, .keys = 1000, .head_size = 7});
  call.inputs.q.data = &memory[2];
  EXPECT_EQ(complaint_about(call), "");
}

TEST(ValidateAttention, NeedsNoDataToPlan) {
  for (const AttentionExtents& extents :
       {AttentionExtents{}, kPacked, AttentionExtents{.has_packed_keys = true, .softmax = true}}) {
    Call call = attention_arguments(extents);
    forget_data(call);
    EXPECT_EQ(complaint_about(call, Purpose::kPlan), "");
  }
}

TEST(ValidateAttention, NeedsNoDataForEmptyTensors) {
  Call dense = attention_arguments({.sequences = 0});
  forget_data(dense);
  EXPECT_EQ(complaint_about(dense), "");
  Call only_padding = attention_arguments({.sequences = 0, .is_varlen = true});
  only_padding.inputs.k.data = only_padding.inputs.v.data = nullptr;
  EXPECT_EQ(complaint_about(only_padding), "");
  Call no_tokens = attention_arguments({.tokens = 0});
  no_tokens.inputs.q.data = no_tokens.output.data = nullptr;
  EXPECT_EQ(complaint_about(no_tokens), "");
}

}  // namespace
}  // namespace freenorm::detail
