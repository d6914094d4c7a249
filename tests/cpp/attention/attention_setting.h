// The shapes and options of one call of attention on a GPU.
#pragma once

#include <optional>
#include <vector>

#include "exact_attention.h"
#include "guarded_heads.h"
#include "short_keys/long_queues.h"

namespace freenorm {

struct AttentionSetting {
  Path path = Path::kOneTile;  // kFused is for heads so many that the norms run apart.
  int heads = 3;
  int keys = 72;                  // In an entry of k's batch.
  int batch = 3;                  // Without offsets.
  int tokens = 150;               // In an entry of q's batch.
  std::vector<int> offsets = {};  // None for dense sequences.
  int peer_groups = 2;            // So few that each takes several tiles. Zero leaves it free.
  DType dtype = DType::kBFloat16;
  IndexType index_type = IndexType::kInt32;
  HeadOrder input_order = HeadOrder::kWithinToken;
  HeadOrder result_order = HeadOrder::kWithinToken;
  bool shares_keys = false;  // All sequences read the first one's keys, through a stride of zero.
  std::optional<int> nan_sequence = {};  // All its tokens are NaN.
  float q_mean = 0.5F;
  Activation activation = Activation::kGeluTanh;
  std::optional<float> scale = {};
  std::optional<NormKind> pre_norm = NormKind::kLayer;
  bool has_post_norm = true;
  bool inner_residual = true;
  bool outer_residual = true;
  bool has_pre_gain = true;
  bool has_pre_bias = true;
  bool has_post_gain = true;
  bool saves_for_backward = true;
  float pre_eps = Norm{}.eps;
  float post_eps = Norm{}.eps;
  bool centers_pre_gain = false;  // On zero.
  bool centers_post_gain = false;
  std::optional<int> sm_count = {};  // In place of `peer_groups`.

  // The remaining members are for the long-KV kernels.
  bool has_long_keys = false;
  std::vector<int> key_offsets = {};
  int head_size = kAttentionHeadSize;
  int group = 1;                // The heads of q that share one of k.
  bool shares_queries = false;  // All sequences read the first one's queries.
  Window window = {};
  bool softmax = false;  // In place of the activation.
  bool deterministic = true;
  bool is_portable = false;  // In place of the path.

  [[nodiscard]] bool is_varlen() const { return !offsets.empty(); }
  [[nodiscard]] bool has_packed_keys() const { return !key_offsets.empty(); }
  [[nodiscard]] int sequences() const {
    return is_varlen() ? static_cast<int>(offsets.size()) - 1 : batch;
  }
  [[nodiscard]] int entries() const { return is_varlen() ? 1 : batch; }
  [[nodiscard]] int all_tokens() const { return entries() * tokens; }
  [[nodiscard]] int columns() const { return heads * head_size; }
  [[nodiscard]] int key_entries() const { return has_packed_keys() ? 1 : sequences(); }
  [[nodiscard]] int key_columns() const { return columns() / group; }

  [[nodiscard]] int start_of(int sequence) const {
    return is_varlen() ? offsets[sequence] : sequence * tokens;
  }
  [[nodiscard]] bool is_padding(int token) const {
    return token < start_of(0) || token >= start_of(sequences());
  }
  [[nodiscard]] int first_key_of(int sequence) const {
    return has_packed_keys() ? key_offsets[sequence] : sequence * keys;
  }
  // Nothing for padding.
  [[nodiscard]] std::optional<int> sequence_of_key(int key) const {
    for (int sequence = 0; sequence < sequences(); ++sequence) {
      if (first_key_of(sequence) <= key && key < first_key_of(sequence + 1)) {
        return sequence;
      }
    }
    return std::nullopt;
  }
  [[nodiscard]] bool is_in_nan_sequence(int token) const {
    return nan_sequence && start_of(*nan_sequence) <= token && token < start_of(*nan_sequence + 1);
  }

  [[nodiscard]] GuardedHeads like_q(HeadOrder order) const {
    return {entries(), tokens, heads, head_size, dtype, order};
  }
  [[nodiscard]] GuardedHeads like_k(HeadOrder order) const {
    return {key_entries(), keys, heads / group, head_size, dtype, order};
  }
  [[nodiscard]] Extents extents() const { return {all_tokens(), columns()}; }

  [[nodiscard]] bool is_alone() const {
    return !pre_norm && !has_post_norm && !inner_residual && !outer_residual;
  }

  // The portable kernels may run them apart, and otherwise round what waits for the post-norm.
  [[nodiscard]] bool has_norms_apart() const { return path == Path::kFused || is_portable; }

  // With too few SMs for one peer group.
  [[nodiscard]] AttentionSetting apart() const {
    AttentionSetting setting = on(Path::kFused);
    setting.sm_count = heads - 1;
    return setting;
  }

  // As gdpa.
  [[nodiscard]] AttentionSetting alone() const {
    AttentionSetting setting = *this;
    setting.path = Path::kOneTile;
    setting.pre_norm.reset();
    setting.has_post_norm = setting.inner_residual = setting.outer_residual = false;
    return setting;
  }

  // The path says how the heads of a token exchange. With kOneTile they do not, which leaves gdpa.
  [[nodiscard]] AttentionSetting on(Path forced) const {
    AttentionSetting setting = *this;
    setting.path = forced;
    return forced == Path::kOneTile ? alone() : setting;
  }

  // A bit of `parts` keeps each of the two norms and the two residuals.
  [[nodiscard]] AttentionSetting with_parts(int parts) const {
    AttentionSetting setting = *this;
    setting.pre_norm = (parts & 1) != 0 ? pre_norm : std::nullopt;
    setting.has_post_norm = (parts & 2) != 0;
    setting.inner_residual = (parts & 4) != 0;
    setting.outer_residual = (parts & 8) != 0;
    setting.path = setting.pre_norm || setting.has_post_norm ? path : Path::kOneTile;
    return setting;
  }
};

// Lengths of 1, 127, 128, 129, 0 and 300, with padding on both sides.
inline AttentionSetting jagged_setting() {
  return {.tokens = 720, .offsets = {3, 4, 131, 259, 388, 388, 688}};
}

inline AttentionSetting long_queues_setting() {
  return {.heads = LongQueues::kHeads,
          .keys = 8,
          .tokens = LongQueues::tokens(),
          .offsets = LongQueues::offsets(),
          .peer_groups = LongQueues::kPeerGroups};
}

// In fp16, whose tolerance is the tighter.
inline AttentionSetting small_setting() {
  return {.path = Path::kCluster,
          .heads = 2,
          .keys = 40,
          .batch = 2,
          .tokens = 70,
          .dtype = DType::kFloat16};
}

}  // namespace freenorm
