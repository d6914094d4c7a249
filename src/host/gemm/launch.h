// Lowers the operands of any fused GEMM, and launches it.
#pragma once

#include <span>

#include "gemm/gemm_params.h"
#include "gemm/kernel_table.h"
#include "host/runtime/launch.h"

namespace freenorm::detail {

struct GemmLaunch {
  std::span<const ConstMatrix> x;  // One matrix, or one for each weight if the kernel sums them.
  std::span<const ConstMatrix> weights;  // Up to kMaxLinears, all in one layout.
  TileSchedule schedule;
  void* queues;  // The memory of schedule.queues().
  void* epilogue_params;
  int epilogue_steps;
  Extra extra;
  // A fold runs just before, and leaves DRAM idle for a few microseconds.
  bool follows_fold = false;
  bool pairs_linears = false;
};

class GemmLauncher : public Launcher {
 public:
  explicit GemmLauncher(const GemmKernel& kernel)
      : Launcher(kernel.function, kernel.tile.threads(), kernel.shared_bytes), kernel_(kernel) {}

  void launch_gemm(const GemmLaunch& gemm, Stream stream) const;

 private:
  GemmKernel kernel_;
};

}  // namespace freenorm::detail
