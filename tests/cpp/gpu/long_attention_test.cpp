// The long-KV forward kernel on a GPU, through the public interface.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "../attention/attention_call.h"
#include "../attention/attention_paths.h"
#include "../attention/long_keys/settings.h"
#include "../device/exact_dropout.h"

namespace freenorm {
namespace {

class LongAttentionOnGpu : public OnHopper {
 protected:
  void check(const AttentionSetting& setting) {
    AttentionCall call(setting, random_);
    ASSERT_NO_FATAL_FAILURE(run_long_kernel(call, kGdpa, kNormAttention));
    call.check_results();
  }

  void check_each(NamedSettings (*settings)(bool)) {
    for_each_setting(settings, [&](const AttentionSetting& setting) { check(setting); });
  }
};

TEST_F(LongAttentionOnGpu, TakesAnyHeadsAndSequencesAndWindows) {
  for (const auto settings : {dense_long_settings, packed_long_settings, windowed_long_settings}) {
    check_each(settings);
  }
}

TEST_F(LongAttentionOnGpu, FollowsTheStridesOfEachTensor) { check_each(strided_long_settings); }

TEST_F(LongAttentionOnGpu, AppliesAnyOfItsNormsAndResiduals) { check_each(long_settings_of_norms); }

// A replay finds the queue and the mailboxes as the one before left them.
TEST_F(LongAttentionOnGpu, ReplaysInAGraphWithNothingSaved) {
  AttentionSetting setting = packed_long_setting(true).on(Path::kGlobal);
  setting.saves_for_backward = false;
  AttentionCall call(setting, random_);
  ASSERT_NO_FATAL_FAILURE(kNormAttention.run_guarded(call.arguments(), Launch::kInGraph, [&] {
    call.check_results();
    call.renew({0, 130, 135, 200, 200, 255});
  }));
  call.check_results();
}

DeviceMemory uploaded(const void* data, std::size_t bytes) {
  DeviceMemory memory = poisoned(bytes);
  EXPECT_EQ(cudaMemcpy(memory.get(), data, bytes, cudaMemcpyDefault), cudaSuccess);
  return memory;
}

// A call of gdpa with a boolean mask for each sequence and head. Its blocks are empty, full or
// partial. Query 5 sees no key, and neither does a whole work tile of the second sequence.
class MaskedCall {
 public:
  MaskedCall(const AttentionSetting& setting, std::mt19937& random)
      : setting_(setting), call_(setting, random) {
    for (int token = 0; token < setting.all_tokens(); ++token) {
      const int entry = token / setting.tokens;
      const int query = token % setting.tokens;
      const int work_tile = (setting.tokens - 1 - query) / 128;
      const bool is_blind = query == 5 || (entry == 1 && work_tile == 1);
      for (int head = 0; head < setting.heads; ++head) {
        for (int key = 0; key < setting.keys; ++key) {
          const int kind = (entry + work_tile + (setting.keys - 1 - key) / 128) % 3;
          sees_.push_back(!is_blind && (kind == 1 || (kind == 2 && random() % 2 == 0)) ? 1 : 0);
        }
      }
    }
  }

  // The attention follows the reduction in the stream, with no wait between them.
  void run() {
    const MaskShape shape{setting_.batch, setting_.heads, setting_.tokens, setting_.keys};
    const DeviceMemory elements = uploaded(sees_.data(), sees_.size());
    const AttentionMask mask{.data = static_cast<const bool*>(elements.get()),
                             .shape = shape,
                             .query_stride = shape.heads * shape.keys,
                             .head_stride = shape.keys,
                             .batch_stride = shape.queries * shape.heads * shape.keys};
    std::vector<unsigned char> guard(4096);
    const std::size_t bytes = reduced_mask_bytes(shape);
    const DeviceMemory reduced = poisoned(bytes + guard.size());
    GdpaArguments arguments = call_.gdpa_arguments();
    arguments.inputs.mask = ReducedMask{reduced.get(), shape};
    arguments.output = output_.view();
    arguments.log_sums = when(setting_.softmax, lse_.vector());
    Plan plan;
    ASSERT_EQ(plan_gdpa(arguments, plan).message, "");
    const DeviceMemory workspace = poisoned(plan.workspace_bytes + guard.size());
    ASSERT_EQ(reduce_mask(mask, reduced.get(), nullptr).message, "");
    ASSERT_EQ(gdpa(arguments, {workspace.get(), plan.workspace_bytes}, nullptr).message, "");
    const std::byte* end = static_cast<std::byte*>(reduced.get()) + bytes;
    ASSERT_EQ(cudaMemcpy(guard.data(), end, guard.size(), cudaMemcpyDefault), cudaSuccess);
    EXPECT_EQ(guard, std::vector<unsigned char>(guard.size(), 0xFF));
  }

  void check_results() {
    const std::vector<ExactToken> exact = exact_heads();
    output_.expect("output", [&](int token, int column) {
      return exact[token * setting_.heads + column / setting_.head_size].output[column];
    });
    if (setting_.softmax) {
      expect_matrix("log_sums", lse_, [&](int, int at) {
        const int head = at / setting_.all_tokens();
        const ExactToken& token = exact[at % setting_.all_tokens() * setting_.heads + head];
        if (token.seen_keys.empty()) {
          EXPECT_EQ(lse_(0, at), -INFINITY) << "at " << at;
          return kAnything;
        }
        const auto [value, slack] = token.lse[head];
        return Expected{value * std::numbers::log2e, slack * std::numbers::log2e};
      });
    }
  }

 private:
  // For each token and head, the token's attention to only the keys that it sees in that head.
  [[nodiscard]] std::vector<ExactToken> exact_heads() const {
    const ExactNormAttention attention = call_.exact_norm_attention();
    std::vector<ExactToken> exact;
    auto sees = sees_.begin();
    for (int entry = 0; entry < setting_.batch; ++entry) {
      const ExactKeys all = call_.keys(entry);
      for (int row = 0; row < setting_.tokens * setting_.heads; ++row) {
        ExactKeys seen;
        for (int key = 0; key < setting_.keys; ++key) {
          if (*sees++ != 0) {
            seen.k.push_back(all.k[key]);
            seen.v.push_back(all.v[key]);
          }
        }
        const Row q = call_.q(setting_.start_of(entry) + row / setting_.heads);
        exact.push_back(attention.forward(q, seen, 0));
      }
    }
    return exact;
  }

  AttentionSetting setting_;
  AttentionCall call_;
  std::vector<std::uint8_t> sees_;  // [batch, queries, heads, keys]
  GuardedHeads output_ = setting_.like_q(HeadOrder::kWithinToken);
  GuardedMatrix lse_{1, setting_.all_tokens() * setting_.heads, 8, DType::kFloat32};
};

TEST_F(LongAttentionOnGpu, HidesTheKeysOfAMaskThatWasJustReduced) {
  for (const bool softmax : {false, true}) {
    SCOPED_TRACE(softmax ? "with softmax" : "with an activation");
    const AttentionSetting setting{.heads = 2,
                                   .keys = 330,
                                   .batch = 2,
                                   .tokens = 300,
                                   .head_size = softmax ? 72 : 64,
                                   .group = 2,
                                   .softmax = softmax};
    MaskedCall call(setting.alone(), random_);
    ASSERT_NO_FATAL_FAILURE(call.run());
    call.check_results();
  }
}

// Follows the description in freenorm/attention.h. `i` and `j` are negative.
bool is_kept(float rate, std::uint64_t seed, int head, int first_token, int i, int j) {
  const auto word = [](int value) { return static_cast<std::uint32_t>(value); };
  const PhiloxBlock block =
      exact_philox({word(head), word(i & ~8), word(first_token), word(j & ~9)}, seed);
  const int index = (j & 8) / 2 + (i & 8) / 4 + (j & 1);
  const std::uint32_t number = index % 2 == 0 ? block[index / 2] % 65536 : block[index / 2] / 65536;
  return number >= std::nearbyint(rate * 65536.0);
}

// All probs are equal. Each key adds to one column, where no other has the same power of two, so
// the output shows which probs were kept.
TEST_F(LongAttentionOnGpu, DropsTheProbsThatTheHeaderDefines) {
  constexpr int kKeys = 203;
  constexpr int kTokens = 140;
  constexpr int kSize = 128;
  constexpr float kRate = 0.3F;
  constexpr std::uint64_t kSeed = 0x0123456789ABCDEF;
  const AttentionSetting setting{
      .heads = 2, .keys = kKeys, .batch = 2, .tokens = kTokens, .head_size = kSize, .group = 2};
  const auto value_of = [](int key) { return 1 << key / kSize; };
  GuardedHeads q = setting.like_q(HeadOrder::kWithinToken);
  GuardedHeads v = setting.like_k(HeadOrder::kWithinToken);
  GuardedHeads output = setting.like_q(HeadOrder::kWithinToken);
  q.fill([](int, int) { return 0; });
  v.fill([&](int token, int column) {
    const int key = token % kKeys;
    return key % kSize == column ? value_of(key) : 0;
  });
  const DeviceMemory seed = uploaded(&kSeed, sizeof kSeed);
  const GdpaArguments arguments{
      .inputs = {.q = q.view(),
                 .k = v.view(),
                 .v = v.view(),
                 .activation = Activation::kNone,
                 .softmax = true,
                 .dropout = {kRate, static_cast<const std::uint64_t*>(seed.get())}},
      .output = output.view(),
      .request = {.path = Path::kOneTile}};
  ASSERT_NO_FATAL_FAILURE(kGdpa.run_guarded(arguments));
  output.expect("output", [&](int token, int column) {
    const int query = token % kTokens;
    double sum = 0;
    for (int key = column % kSize; key < kKeys; key += kSize) {
      if (is_kept(kRate, kSeed, column / kSize, token - query, query - kTokens, key - kKeys)) {
        sum += value_of(key) / (1.0 - kRate) / kKeys;
      }
    }
    return Expected{sum, 10 * kFp32Error * sum};
  });
}

}  // namespace
}  // namespace freenorm
