// The room for the splits' parts of a kernel's results, and their merging. See attention/splits.h.
#pragma once

#include <vector>

#include "attention/head_passes.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {

// Lays out the parts of a result that has the shape of `like`.
inline SplitParts lay_out_parts(WorkspaceAllocator& room, int splits, const ConstHeads& like,
                                bool has_totals) {
  if (splits == 1) {
    return {};
  }
  const std::int64_t tokens = like.batch * like.tokens;
  const std::int64_t rows = splits * tokens * like.heads;
  const auto allocate = [&]<class Value>(Value, std::int64_t count) {
    return room.allocate<Value>(padded(count * std::int64_t{sizeof(Value)}));
  };
  return {.splits = splits,
          .tokens = static_cast<int>(tokens),
          .heads = static_cast<int>(like.heads),
          .head_size = static_cast<int>(like.head_size),
          .rows = allocate(float{}, rows * like.head_size),
          .totals = has_totals ? allocate(SoftmaxTotal{}, rows) : nullptr};
}

inline std::size_t parts_bytes(int splits, const ConstHeads& like, bool has_totals = false) {
  WorkspaceAllocator room(nullptr);
  lay_out_parts(room, splits, like, has_totals);
  return room.used();
}

// Serves one launch, whose results all have these sequences.
class SplitResults {
 public:
  SplitResults(int splits, const Sequences& sequences, void* workspace)
      : splits_(splits), sequences_(sequences), room_(workspace) {}

  // Each returns where the kernel is to leave its parts. A result with null data gets none.
  SplitParts summed(const Heads& result);
  SplitParts attention(const Heads& result, const AttentionInputs& inputs, float* lse);

  // Call this after the kernel's launch.
  void merge(bool is_on_hopper, Stream stream) const;

 private:
  SplitParts add(SplitMerge merge, bool has_totals);

  int splits_;
  Sequences sequences_;
  WorkspaceAllocator room_;
  std::vector<SplitMerge> merges_;
};

}  // namespace freenorm::detail
