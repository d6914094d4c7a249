// What the GEMM kernel requires of a weight.
#include "host/gemm/requirements.h"

namespace freenorm::detail {

const char* why_weight_unsupported(const ConstMatrix& weight) {
  if (weight.columns == 0) {
    return kEmptyK;
  }
  if (weight.columns % 8 != 0 || weight.rows % 8 != 0) {
    return "the fused kernels need K and N to be multiples of 8";
  }
  return suits_tensor_map(as_stored(weight)) ? nullptr : kMisaligned;
}

}  // namespace freenorm::detail
