// A workspace for streaming passes around an attention kernel.
#pragma once

#include <vector>

#include "device/layout.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {

// `sum = a + b`, where b may be absent, with null data.
struct HeadSum {
  Heads sum;
  ConstHeads a;
  ConstHeads b = {};
};

// Also hands out tensors that have the shape of q.
class HeadTemporaries : public WorkspaceAllocator {
 public:
  HeadTemporaries(const ConstHeads& q, void* workspace) : WorkspaceAllocator(workspace), q_(q) {}

  Heads allocate_heads(DType dtype) {
    const std::int64_t elements = q_.batch * q_.tokens * q_.heads * q_.head_size;
    void* data = allocate(padded(elements * size_of(dtype)));
    return {data, dtype, q_.batch, q_.tokens, q_.heads, q_.head_size};
  }

  // Returns the view as a matrix. If it is not one, adds a copy that is to `copies`, and points
  // `view` at the copy.
  ConstMatrix matrix_of(ConstHeads& view, std::vector<HeadSum>& copies) {
    if (!is_matrix(view)) {
      view = copies.emplace_back(HeadSum{allocate_heads(view.dtype), view}).sum;
    }
    return as_matrix(view);
  }

 private:
  ConstHeads q_;
};

}  // namespace freenorm::detail
