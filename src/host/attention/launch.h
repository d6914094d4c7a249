// Lowers what all the attention kernels have in common, and launches any of them.
#pragma once

#include <optional>

#include "attention/long_keys/params.h"
#include "attention/short_keys/params.h"
#include "host/attention/planning/planner.h"
#include "host/runtime/launch.h"

namespace freenorm::detail {

NormOptions options_of(const AttentionNorms& norms);
float scale_of(const AttentionInputs& inputs);
WindowMask window_of(const AttentionInputs& inputs);  // Its rows are the queries.
BlockMask mask_of(const AttentionInputs& inputs);

// A tensor that is absent or empty gets a blank map, which no kernel uses.
CUtensorMap head_map(const std::optional<ConstHeads>& view);

// Returns the view as the long-KV and the portable kernels see it. See Span.
template <class Void>
BasicHeads<Void> by_sequence(BasicHeads<Void> view, const Sequences& sequences) {
  if (sequences.is_varlen()) {
    view.batch = view.tokens;
    view.batch_stride = view.token_stride;
  }
  return view;
}

ShortKeysParams short_keys_params(const AttentionInputs& inputs, const AttentionNorms& norms,
                                  const AttentionConfig& config, const AttentionWorkspace& parts);

LongKeysParams long_keys_params(const AttentionInputs& inputs, const AttentionNorms& norms,
                                const AttentionConfig& config, const AttentionWorkspace& parts);

LongKeysKind kind_of(const AttentionInputs& inputs);

class AttentionLauncher : public Launcher {
 public:
  explicit AttentionLauncher(const AttentionKernel& kernel)
      : Launcher(kernel.function, kernel.threads, kernel.shared_bytes) {}

  void launch_attention(const AttentionConfig& config, void* params, void* pass_params,
                        Stream stream) const;
};

}  // namespace freenorm::detail
