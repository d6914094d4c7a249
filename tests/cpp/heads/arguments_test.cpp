// Invalid heads are named, and valid ones get the kernels that suit them.
#include <gtest/gtest.h>

#include "../host/imagined_devices.h"
#include "../host/imagined_operands.h"
#include "host/heads/operation.h"
#include "host/norm_linear/operation.h"
#include "imagined_projection.h"

namespace freenorm::detail {
namespace {

using Call = ImaginedProjection;

void* anywhere(std::int64_t /*bytes*/) { return memory.data(); }

NormLinearChoice choice_for(const Call& call, const DeviceFacts& device = kH200) {
  validate(call, Purpose::kRun);
  return choose(problem_of(call), device, call.request);
}

Plan plan_for(const ProjectionShape& shape, const DeviceFacts& device = kH200) {
  return choice_for(Call(shape, anywhere), device).plan;
}

TEST(HeadArguments, MistakesInTheTransformAreNamed) {
  const auto validate_changed = [](const auto& change) {
    Call call({}, anywhere);
    change(call);
    validate(call, Purpose::kRun);
  };
  expect_complaints<Call>(
      validate_changed,
      {{"heads.head_size is 127", [](Call& c) { c.heads->head_size = 127; }},
       {"heads.head_size is 0", [](Call& c) { c.heads->head_size = 0; }},
       {"heads.head_size is 4098", [](Call& c) { c.heads->head_size = 4098; }},
       {"heads.query_heads is -1", [](Call& c) { c.heads->query_heads = -1; }},
       {"heads.query_heads is 17, which", [](Call& c) { c.heads->query_heads = 17; }},
       {"heads.key_heads is 8, which", [](Call& c) { c.heads->query_heads = 15; }},
       {"heads.key_heads is 8, which", [](Call& c) { c.linears = c.linears.first(1); }},
       {"heads.key_heads is 0", [](Call& c) { c.heads->query_heads = c.heads->key_heads = 0; }},
       {"heads has neither", [](Call& c) { c.heads = {128, 16, 8}, c.head_saves.reset(); }},
       {"heads.norm.eps is -1", [](Call& c) { c.heads->norm->eps = -1; }},
       {"heads.norm.key.bias has size 64", [](Call& c) { c.heads->norm->key.bias = vector(64); }},
       {"heads.rope.cos has 65 columns", [](Call& c) { c.heads->rope->cos = matrix(4096, 65); }},
       {"heads.rope.sin has shape", [](Call& c) { c.heads->rope->sin.rows = 1; }},
       {"heads.rope.sin is bf16", [](Call& c) { c.heads->rope->sin = matrix(4096, 64); }},
       {"heads.rope.cos has a row count of 3",
        [](Call& c) { c.heads->rope = {matrix(3, 64), matrix(3, 64)}; }},
       {"heads.rope.positions has size 0", [](Call& c) { c.heads->rope->positions.emplace(); }},
       {"heads.rope.positions has null data",
        [](Call& c) { c.heads->rope->positions = Positions{.size = 4096}; }},
       {"heads is present", [](Call& c) { c.activation = Activation::kRelu; }},
       {"head_saves is present", [](Call& c) { c.heads->norm.reset(); }},
       {"head_saves.normalized has shape", [](Call& c) { c.head_saves->normalized.columns = 8; }},
       {"head_saves.rstd is bf16", [](Call& c) { c.head_saves->rstd = matrix(4096, 24); }},
       {"sample_affine.weight has 3 rows",
        [](Call& c) { c.sample_affine.weight = matrix(3, 1024); }},
       {"sample_affine is present",
        [](Call& c) { c.skips_norm = true, c.sample_affine.bias = matrix(4, 1024); }}});
}

TEST(HeadArguments, MistakesInTheBackwardPassAreNamed) {
  using Backward = HeadsBackwardArguments;
  const auto validate_changed = [](const auto& change) {
    Backward arguments = Call({}, anywhere).backward();
    change(arguments);
    validate(arguments, Purpose::kRun);
  };
  EXPECT_NO_THROW(validate_changed([](Backward& b) { b.value = {}, b.grad_bias.reset(); }));
  expect_complaints<Backward>(
      validate_changed,
      {{"key.grad_output has 7 heads", [](Backward& b) { b.key.grad_output.heads = 7; }},
       {"value.grad_output has -1 heads", [](Backward& b) { b.value.grad_output.heads = -1; }},
       {"value.grad_output has shape", [](Backward& b) { b.value.grad_output.batch = 2; }},
       {"query.grad_output has strides", [](Backward& b) { b.query.grad_output.head_stride = -1; }},
       {"query.grad_output is fp32",
        [](Backward& b) { b.query.grad_output.dtype = DType::kFloat32; }},
       {"key.grad_product has shape", [](Backward& b) { b.key.grad_product.columns = 8; }},
       {"key.grad_product is fp16",
        [](Backward& b) { b.key.grad_product.dtype = DType::kFloat16; }},
       {"saves is absent", [](Backward& b) { b.saves.reset(); }},
       {"saves.rstd has shape", [](Backward& b) { b.saves->rstd.columns = 16; }},
       {"grad_query_affine.weight is present",
        [](Backward& b) { b.heads.norm.reset(), b.saves.reset(); }},
       {"grad_key_affine.bias has size", [](Backward& b) { b.grad_key_affine.bias = vector(3); }},
       {"grad_bias has size", [](Backward& b) { b.value = {}; }}});
}

TEST(HeadPlanner, LargeProjectionsGetATileOfWholeHeads) {
  for (const std::int64_t head_size : {64, 128, 256}) {
    for (const bool is_joined : {false, true}) {
      const Plan plan =
          plan_for({.rows = 16384, .k = 2048, .head_size = head_size, .is_joined = is_joined});
      EXPECT_EQ(plan.path, Path::kUnfused);
      EXPECT_GE(plan.tile_columns, head_size) << plan.kernel();
    }
  }
}

TEST(HeadPlanner, ARequestGetsEitherTileThatHoldsAHead) {
  for (const int tile_rows : {128, 192}) {
    Call call({.rows = 240, .k = 72}, anywhere);
    call.request = {.path = Path::kUnfused, .tile_rows = tile_rows, .sm_count = 2};
    EXPECT_EQ(choice_for(call).plan.tile_rows, tile_rows);
  }
  Call call({.head_size = 256}, anywhere);
  call.request = {.path = Path::kUnfused, .tile_rows = 192};
  EXPECT_EQ(status_of([&] { choice_for(call); }).code, StatusCode::kUnsupported);
}

TEST(HeadPlanner, OtherHeadsAndOtherGpusGetCublas) {
  EXPECT_EQ(plan_for({.head_size = 80}).ctas, 0);
  EXPECT_EQ(plan_for({.rotary_size = 96}).ctas, 0);
  EXPECT_EQ(plan_for({}, kA100).ctas, 0);
}

TEST(HeadPlanner, FewRowsGetTheDecodeKernelAtAnyHeadSize) {
  EXPECT_EQ(plan_for({.rows = 8}).path, Path::kDecode);
  EXPECT_EQ(plan_for({.rows = 8, .head_size = 80}).path, Path::kDecode);
}

TEST(HeadPlanner, RepeatingAnglesAreGatheredOnce) {
  Call call({.rows = 16384, .period = 2048}, anywhere);
  call.skips_norm = true;
  EXPECT_EQ(std::get<NormThenGemmConfig>(choice_for(call).config).angle_bytes, 2048 * 128 * 2);
}

TEST(HeadPlanner, AnAffineForEachSampleTakesTheStreamingNorm) {
  for (const std::int64_t rows : {8, 4096}) {
    Call call({.rows = rows}, anywhere);
    call.heads.reset();
    call.head_saves.reset();
    call.sample_affine.weight = matrix(4, 1024);
    EXPECT_TRUE(choice_for(call).plan.norm_comes_first);
  }
}

TEST(HeadPlanner, ALinearHasOnlyItsOwnHeads) {
  const HeadsProblem heads{.layout = {64}, .query_columns = 192, .columns = 256};
  const auto of = [&](int first_column, int width) {
    const auto [query_end, key_end, first_head] = heads.in_linear(first_column, width);
    return std::array{query_end, key_end, first_head};
  };
  EXPECT_EQ(of(0, 320), (std::array{192, 256, 0}));
  EXPECT_EQ(of(0, 192), (std::array{192, 192, 0}));
  EXPECT_EQ(of(192, 128), (std::array{0, 64, 3}));
  EXPECT_EQ(of(256, 64), (std::array{0, 0, 4}));
}

TEST(HeadPlanner, TheSumsTakeLittleRoomAtAnyLength) {
  HeadsBackwardArguments arguments = Call({.rows = 1 << 24}, anywhere).backward();
  EXPECT_LT(lay_out(arguments, nullptr).bytes, 10 << 20);
  arguments.grad_bias.reset();
  EXPECT_LT(lay_out(arguments, nullptr).bytes, 1 << 20);
}

}  // namespace
}  // namespace freenorm::detail
