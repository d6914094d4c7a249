// reduce_mask: validate, launch.
#include <tuple>

#include "attention/masks/reduce_mask.h"
#include "host/attention/operation.h"
#include "host/runtime/cuda_check.h"

namespace freenorm {

std::size_t reduced_mask_bytes(const MaskShape& shape) {
  using namespace detail;
  const bool is_valid = status_of([&] { validate(shape); }).ok();
  return is_valid ? BlockMask::of(shape, nullptr).words() * sizeof(std::uint32_t) : 0;
}

Status reduce_mask(const AttentionMask& mask, void* reduced, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(mask, reduced);
    if (is_empty(mask.shape)) {
      return;
    }
    std::ignore = Site{stream}.device();  // Refuses a GPU that has no kernels.
    check(launch_reduce_mask(mask, BlockMask::of(mask.shape, reduced), stream),
          "launching the mask's reduction");
  });
}

}  // namespace freenorm
