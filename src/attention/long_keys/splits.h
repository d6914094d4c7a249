// How the long-KV kernels split a work tile. Its splits have consecutive slots.
#pragma once

#include "attention/splits.h"

namespace freenorm::detail {

struct LongSplits {
  int of_tokens = 1;  // The shares of the other side's tokens.
  int of_heads = 1;   // Going backward, the equal shares of the heads of q that have one head of k.

  [[nodiscard]] FREENORM_HOST_DEVICE int count() const { return of_tokens * of_heads; }

  [[nodiscard]] FREENORM_HOST_DEVICE Split token_share(int split) const {
    return {split / of_heads, of_tokens};
  }
  [[nodiscard]] FREENORM_HOST_DEVICE Split head_share(int split) const {
    return {split % of_heads, of_heads};
  }

  bool operator==(const LongSplits&) const = default;
};

}  // namespace freenorm::detail
