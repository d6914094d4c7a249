// A boolean mask for attention. It is reduced once, and then serves any number of calls.
#pragma once

#include <cstddef>
#include <cstdint>

#include "freenorm/status.h"
#include "freenorm/views.h"

namespace freenorm {

// Where `batch`, `heads` or `queries` is 1, one entry serves them all.
struct MaskShape {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 0;
};

// An element is true if its query sees its key. Strides count elements, and may be zero.
struct AttentionMask {
  const bool* data = nullptr;
  MaskShape shape = {};
  std::int64_t key_stride = 1;
  std::int64_t query_stride = shape.keys * key_stride;
  std::int64_t head_stride = shape.queries * query_stride;
  std::int64_t batch_stride = shape.heads * head_stride;
};

// What reduce_mask wrote, and the shape that it was given. The format is private to a release.
struct ReducedMask {
  const void* data = nullptr;
  MaskShape shape = {};
};

// About two bits for each element, with the queries and the keys rounded up to multiples of 128.
// It is zero for a shape that reduce_mask refuses.
std::size_t reduced_mask_bytes(const MaskShape& shape);

// Enqueues kernels that find which blocks of the mask are empty, full or partial. `reduced` is
// device memory of reduced_mask_bytes, at a multiple of 16 bytes.
Status reduce_mask(const AttentionMask& mask, void* reduced, Stream stream);

}  // namespace freenorm
