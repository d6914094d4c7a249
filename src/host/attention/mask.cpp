// reduce_mask: validate, launch.
#include "attention/long_keys/reduce_mask.h"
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
    if (!Site{stream}.device().is_hopper()) {
      fail(StatusCode::kUnsupported, "the attention kernel needs a Hopper GPU");
    }
    check(launch_reduce_mask(mask, BlockMask::of(mask.shape, reduced), stream),
          "launching the mask's reduction");
  });
}

}  // namespace freenorm
