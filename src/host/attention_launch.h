// Lowers what both passes of attention have in common, and launches either.
#pragma once

#include <optional>

#include "attention/attention_params.h"
#include "host/attention_planner.h"
#include "host/launch.h"

namespace freenorm::detail {

inline constexpr AttentionNorms kNothingAround{std::nullopt, std::nullopt, false, false};

// A tensor that is absent or empty gets a blank map, which no kernel uses.
CUtensorMap head_map(const std::optional<ConstHeads>& view);

class AttentionLauncher : public Launcher {
 public:
  explicit AttentionLauncher(const AttentionKernel& kernel)
      : Launcher(kernel.function, kernel.threads, kernel.shared_bytes) {}

  void launch_attention(const AttentionInputs& inputs, const AttentionNorms& norms,
                        const AttentionConfig& config, void* mailboxes, void* pass_params,
                        Stream stream) const;
};

}  // namespace freenorm::detail
