// How the tokens of a tensor divide into sequences: varlen, with offsets, or all of one length.
#pragma once

#include <cstdint>

#include "device/portable.h"

namespace freenorm::detail {

struct Sequences {
  // There are `count + 1` offsets. The pointer is null if every sequence has `rows` tokens.
  const void* offsets;
  bool has_int64_offsets;
  int count;
  // The tokens in one entry of the batch. A varlen tensor has one entry, and no batch has more than
  // kMaxExtent tokens in all.
  int rows;

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_varlen() const { return offsets != nullptr; }

  // The tokens before a sequence. Whatever the offsets hold, this stays within the tensor.
  [[nodiscard]] FREENORM_HOST_DEVICE int offset(int sequence) const {
    if (!is_varlen()) {
      return sequence * rows;
    }
    const std::int64_t stored = has_int64_offsets
                                    ? static_cast<const std::int64_t*>(offsets)[sequence]
                                    : static_cast<const std::int32_t*>(offsets)[sequence];
    return static_cast<int>(stored < 0 ? 0 : stored > rows ? rows : stored);
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int batch_entry(int sequence) const {
    return is_varlen() ? 0 : sequence;
  }

  [[nodiscard]] FREENORM_HOST_DEVICE int token(int sequence, int row) const {
    return batch_entry(sequence) * rows + row;
  }
};

}  // namespace freenorm::detail
