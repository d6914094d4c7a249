// The calls that both passes of the long-KV kernels are tried on.
#pragma once

#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "../attention_setting.h"

namespace freenorm {

using NamedSettings = std::vector<std::pair<const char*, AttentionSetting>>;

// Two work tiles of queries and two KV blocks, of which one each is partial. The exact results take
// far longer than the kernels, so it is no larger.
inline AttentionSetting long_setting(bool softmax) {
  return {.path = Path::kCluster,
          .heads = 2,
          .keys = 140,
          .batch = 1,
          .tokens = 135,
          .dtype = DType::kFloat16,
          .has_long_keys = true,
          .head_size = 64,
          .softmax = softmax};
}

// For what does not depend on the tiles.
inline AttentionSetting tiny_long_setting(bool softmax) {
  AttentionSetting setting = long_setting(softmax);
  setting.batch = 2;
  setting.tokens = 21;
  setting.keys = 30;
  return setting;
}

// Queries of 1, 129, 0, 40 and 70 meet keys of 257, 128, 20, 0 and 5. Both have padding around.
inline AttentionSetting packed_long_setting(bool softmax) {
  AttentionSetting setting = long_setting(softmax);
  setting.tokens = 260;
  setting.offsets = {3, 4, 133, 133, 173, 243};
  setting.keys = 430;
  setting.key_offsets = {7, 264, 392, 412, 412, 417};
  return setting;
}

// With both values of `softmax`, these reach every instance of the kernels.
inline NamedSettings dense_long_settings(bool softmax) {
  const auto of_kind = [&](DType dtype, int head_size, Path path) {
    AttentionSetting setting = long_setting(softmax).on(path);
    setting.dtype = dtype;
    setting.head_size = head_size;
    return setting;
  };
  AttentionSetting grouped = of_kind(DType::kFloat16, 64, Path::kGlobal);
  grouped.heads = 6;
  grouped.group = 3;
  grouped.tokens = 70;
  return {{"bf16, 128", of_kind(DType::kBFloat16, 128, Path::kCluster)},
          {"bf16, 64, alone", of_kind(DType::kBFloat16, 64, Path::kOneTile)},
          {"fp16, 128, alone", of_kind(DType::kFloat16, 128, Path::kOneTile)},
          {"fp16, 64, grouped", grouped}};
}

inline NamedSettings packed_long_settings(bool softmax) {
  const AttentionSetting packed = packed_long_setting(softmax);
  AttentionSetting wide = packed.alone();
  wide.index_type = IndexType::kInt64;
  wide.group = 2;
  wide.peer_groups = 0;
  AttentionSetting pooling = packed.on(Path::kGlobal);
  pooling.offsets = {};
  pooling.batch = packed.sequences();
  pooling.tokens = 9;
  pooling.shares_queries = true;
  AttentionSetting no_keys = tiny_long_setting(softmax);
  no_keys.keys = 0;
  return {{"both packed", packed},
          {"wide offsets on every SM", wide},
          {"shared queries", pooling},
          {"no keys at all", no_keys}};
}

inline NamedSettings windowed_long_settings(bool softmax) {
  AttentionSetting causal = packed_long_setting(softmax);
  causal.window = kCausal;
  AttentionSetting sliding = long_setting(softmax).alone();
  sliding.tokens = 270;
  sliding.keys = 400;
  sliding.window = {.left = 33, .right = 2};
  AttentionSetting ahead = long_setting(softmax);
  ahead.window = {.left = 0, .right = std::int64_t{1} << 40};
  ahead.scale = -0.1F;
  return {{"causal, where some queries see nothing", causal},
          {"sliding, where some keys are never seen", sliding},
          {"ahead, with a negative scale", ahead}};
}

// The norms' backward passes cannot take most of these as matrices.
inline NamedSettings strided_long_settings(bool softmax) {
  AttentionSetting inputs = tiny_long_setting(softmax);
  inputs.input_order = HeadOrder::kBeforeTokens;
  AttentionSetting results = tiny_long_setting(softmax);
  results.result_order = HeadOrder::kBeforeTokens;
  AttentionSetting packed = results;
  packed.input_order = HeadOrder::kBeforeTokens;
  packed.offsets = {2, 5, 18};
  packed.key_offsets = {1, 20, 27};
  AttentionSetting shared = tiny_long_setting(softmax);
  shared.shares_queries = shared.shares_keys = true;
  AttentionSetting one_query = shared;  // This is a matrix, whose rows have a stride of zero.
  one_query.tokens = 1;
  return {{"inputs by head", inputs},      {"results by head", results},
          {"packed, all by head", packed}, {"packed, all by head, alone", packed.alone()},
          {"strides of zero", shared},     {"strides of zero, alone", shared.alone()},
          {"one shared query", one_query}};
}

// Each eps is near the variance that it is added to.
inline NamedSettings long_settings_of_norms(bool softmax) {
  AttentionSetting pre = tiny_long_setting(softmax);
  pre.pre_eps = 0.5F;
  pre.centers_pre_gain = true;
  AttentionSetting post = tiny_long_setting(softmax);
  post.pre_norm = NormKind::kRms;
  post.post_eps = 2;
  post.centers_post_gain = true;
  AttentionSetting many_heads = tiny_long_setting(softmax).on(Path::kGlobal);
  many_heads.heads = 20;
  many_heads.batch = 1;
  NamedSettings settings{
      {"the pre-norm's options", pre}, {"the post-norm's options", post}, {"20 heads", many_heads}};
  AttentionSetting padded = tiny_long_setting(softmax);
  padded.offsets = {2, 5, 18};
  for (int parts = 0; parts < 16; ++parts) {
    settings.emplace_back("some of the parts", padded.with_parts(parts));
  }
  return settings;
}

// Calls `check(setting)` for each, with an activation and with softmax.
template <class Check>
void for_each_setting(NamedSettings (*settings_for)(bool softmax), Check check) {
  for (const bool softmax : {false, true}) {
    int index = 0;
    for (const auto& [name, setting] : settings_for(softmax)) {
      SCOPED_TRACE(testing::Message()
                   << "setting " << index++ << ": " << name << (softmax ? ", with softmax" : ""));
      check(setting);
    }
  }
}

// A call goes through gdpa's entry if nothing surrounds its attention.
template <class Call, class Alone, class Whole>
void run_long_kernel(const Call& call, const Alone& alone, const Whole& whole) {
  Plan plan;
  ASSERT_EQ(whole.plan(call.arguments(), plan, nullptr).message, "");
  ASSERT_TRUE(plan.has_long_keys);
  call.setting().is_alone() ? alone.run_guarded(call.gdpa_arguments())
                            : whole.run_guarded(call.arguments());
}

}  // namespace freenorm
