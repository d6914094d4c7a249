// Turns the kind of a call into the template arguments of its kernel.
#pragma once

#include "attention/long_keys/params.h"
#include "device/built_dtypes.h"
#include "device/element.cuh"

namespace freenorm::detail {

// Returns `kernel.operator()<Element, kSize, kSoftmax, kDrops>()`, or a null kernel for an unknown
// kind.
template <class Kernel>
AttentionKernel with_kind(LongKeysKind kind, Kernel kernel) {
  return find_instance<kBuiltDTypes>(kind.dtype, [&]<DType kDType>() {
    return find_instance<kHeadSizes>(kind.head_size, [&]<int kSize>() {
      return find_instance<kEither>(kind.softmax, [&]<bool kSoftmax>() {
        return find_instance<kEither>(kind.drops, [&]<bool kDrops>() {
          return kernel.template operator()<ElementOf<kDType>, kSize, kSoftmax, kDrops>();
        });
      });
    });
  });
}

}  // namespace freenorm::detail
