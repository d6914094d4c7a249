// Chooses how to run norm_linear. The planner is pure: the same inputs give the same choice, with
// no GPU involved.
#pragma once

#include <array>
#include <span>
#include <variant>
#include <vector>

#include "decode/decode_shape.h"
#include "gemm/kernel_table.h"
#include "host/norm_linear/problem.h"
#include "host/planner/planning.h"
#include "norm/moments.h"

namespace freenorm::detail {

// The unfused path: the streaming norm and then a GEMM, a row batch at a time.
struct NormThenGemmConfig {
  std::int64_t row_batch_size = 0;
  std::optional<GemmConfig> gemm = {};  // Absent if cuBLASLt runs the GEMM.
  std::size_t normalized_bytes = 0;
  std::size_t rest_bytes = 0;
  std::size_t product_bytes = 0;
  std::size_t factor_bytes = 0;
  std::size_t scratch_bytes = 0;
  std::size_t angle_bytes = 0;
};

struct NormLinearChoice {
  Plan plan;
  std::variant<NormThenGemmConfig, GemmConfig, DecodeShape> config;
};

std::size_t folded_weight_bytes(std::int64_t n, std::int64_t k);
std::size_t folded_terms_bytes(std::int64_t n);

// The layout of the workspace on the unfused path. Each part serves one row batch at a time.
struct NormThenGemmWorkspace {
  void* queues;  // For our own GEMM.
  void* normalized;
  RowScaling* rest;   // SplitNorm::rest for each row, or null if the norm is not split.
  void* product;      // In fp32.
  void* factor;       // A gate's second product, unless the caller saves it.
  Workspace scratch;  // For cuBLASLt.
  void* angles;       // See gather_angles.h.
  std::size_t bytes;
};

NormThenGemmWorkspace lay_out(const NormThenGemmConfig& config, void* workspace);

// The layout of the workspace on the lazy path.
struct LazyWorkspace {
  void* queues;
  // These are there only if the problem needs a fold.
  std::array<void*, kMaxLinears> weights = {};
  std::array<void*, kMaxLinears> terms = {};
  std::size_t bytes = 0;
};

LazyWorkspace lay_out(const NormLinearProblem& problem, const GemmConfig& config, void* workspace);

// Every way to run each kernel that fits the device. `tiles` are those of the kernel's GemmRow.
std::vector<GemmConfig> lazy_candidates(
    std::int64_t m, const NormLinearProblem& problem, const DeviceFacts& device,
    std::span<const TileShape> tiles = GemmRow<PreNorm>::kTiles);
std::vector<DecodeShape> decode_candidates(const NormLinearProblem& problem,
                                           const DeviceFacts& device);

// Throws if nothing satisfies the request.
NormLinearChoice choose(const NormLinearProblem& problem, const DeviceFacts& device,
                        const PlanRequest& request);

}  // namespace freenorm::detail
