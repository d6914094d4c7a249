// The time of a product by cuBLASLt. It has so many tiles that each SM gets about an equal share.
#include "host/cost/cublas.h"

#include <algorithm>

namespace freenorm::detail {

double cublas_time(const ProductShape& shape, CublasOutput output, const CostModel& model) {
  constexpr double kLargestTile = 128 * 256;
  const CostParameters& fitted = model.parameters;
  const double k = real(shape.k);
  // A wgmma takes 64 columns of the output, and its rows in eights.
  const double sm_elements = real(round_up<std::int64_t>(shape.m, 8)) *
                             real(round_up<std::int64_t>(shape.n, 64)) / model.device.sm_count;
  const double at_peak = mma_time(sm_elements * k);
  // The longer a product runs, the further the power limit lowers the clock.
  const double multiply =
      at_peak *
      (fitted.cublas_mma + fitted.cublas_throttling * std::log1p(at_peak / fitted.cublas_launch));
  constexpr std::int64_t kLeastDeepK = 512;
  const double added_byte =
      shape.k < kLeastDeepK ? fitted.cublas_shallow_added_byte : fitted.cublas_added_byte;
  const double store =
      sm_elements * model.straddling(shape.n, fitted.cublas_straddling) *
      (fitted.cublas_stored_byte * output.stored_bytes + added_byte * output.added_bytes);

  // An SM's elements are taken to lie in square tiles, each of which loads two edges.
  const double edges = 2 * sm_elements / std::sqrt(std::min(sm_elements, kLargestTile));
  const double load =
      fitted.sm_line * edges * k / kBlockK * model.straddling(shape.k, fitted.cublas_straddling);

  const double dram =
      model.dram_time(kOperandBytes * real(shape.m) * k + shape.weight_bytes() +
                      shape.elements() * (output.stored_bytes + output.added_bytes));
  const double latency = 1 / (1 / (fitted.cublas_term * k) + 1 / fitted.cublas_split_k);
  return fitted.cublas_launch + latency +
         overlapped(multiply + store, load, fitted.cublas_dram * dram);
}

}  // namespace freenorm::detail
