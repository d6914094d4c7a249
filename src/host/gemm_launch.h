// Lowers the operands of any fused GEMM, and launches it.
#pragma once

#include <cstdint>

#include "freenorm/views.h"
#include "gemm/gemm_params.h"

namespace freenorm::detail {

// Describes a row-major matrix to the copy engine, in swizzled boxes of `box_rows` lines. Needs a
// current context.
CUtensorMap tensor_map(const ConstMatrix& matrix, int box_rows);

enum class Residency : std::uint8_t {
  kPerCluster,  // Clusters are independent. The launch may overlap the previous kernel's end.
  kWholeGrid,   // All CTAs run at once, or the launch is refused.
};

class GemmLauncher {
 public:
  // Also gives a new thread its current context.
  explicit GemmLauncher(const GemmKernel& kernel);

  // Zero if the device cannot run clusters of this size.
  [[nodiscard]] int resident_clusters(int cluster_size) const;

  void launch(const ConstMatrix& x, const ConstMatrix& weight, const TileSchedule& schedule,
              void* epilogue_params, Residency residency, Stream stream) const;

 private:
  GemmKernel kernel_;
};

}  // namespace freenorm::detail
