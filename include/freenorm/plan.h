// How a call will run, and how to constrain that choice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace freenorm {

enum class Path : std::uint8_t {
  kFastest,   // Only in a request: lets the planner take any path.
  kFused,     // Only in a request: lets the planner take any path but kUnfused.
  kOneTile,   // Fused linear_norm, backward GEMM or attention that exchanges no statistics.
  kCluster,   // Fused; a row's tiles exchange statistics through distributed shared memory.
  kGlobal,    // Fused; a row's tiles exchange statistics through global memory.
  kUnfused,   // A GEMM and the streaming norm, as separate kernels.
  kLazy,      // Fused norm_linear, in which the GEMM measures x as it passes.
  kDecode,    // norm_linear for up to 64 rows, with its norm fused or skipped.
  kPortable,  // Attention, by the kernels that every GPU from Ampere on runs.
};

// What a plan is for.
enum class Operation : std::uint8_t {
  kForward,  // linear_norm, or norm_linear.
  kLinear,   // norm_linear with `skips_norm`, or product.
  kLinearNormBackward,
  kNormalizeBackward,
  kFoldBackward,
  kAttention,
  kAttentionBackward,
  kLinearActivationBackward,
  kActivationBackward,
  // linear_norm with an fp32 output, or with any of its arguments from `branch` on.
  kBlock,
};

// Limits on the planner. A number that is zero is left to the planner.
//
// With kUnfused, `tile_rows` asks norm_linear for our GEMM in place of cuBLASLt's. That is only a
// preference: a GPU, a layout or a folded LayerNorm that our GEMM cannot take gets cuBLASLt's.
struct PlanRequest {
  Path path = Path::kFastest;
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster_size = 0;
  int sm_count = 0;  // Plan for this many SMs, as when some are to be left for other work.
  int band_width = 0;

  bool operator==(const PlanRequest&) const = default;
};

struct Plan {
  Path path = Path::kUnfused;
  // `tile_rows`, `tile_columns`, `cluster_size` and `ctas` are zero if cuBLASLt runs the GEMM.
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster_size = 0;
  int ctas = 0;
  std::size_t workspace_bytes = 0;
  const char* reason = "";        // Why this path was chosen. A string literal.
  int band_width = 0;             // How many CTAs of a GEMM work side by side on the same rows.
  bool norm_comes_first = false;  // On the unfused path, the norm runs before the GEMM.
  Operation operation = Operation::kForward;
  // Attention uses the long-KV or the portable kernels, which loop over blocks of keys.
  bool has_long_keys = false;
  bool folds = false;         // On the lazy path, a kernel first folds the norm into the weights.
  bool is_ping_pong = false;  // Two warpgroups take turns at whole tiles of the GEMM.
  // The cost model's estimate of the GPU's time, which is good enough to rank ways to do one job.
  // It is zero for an empty call, and for an operation whose planner has no such model.
  double microseconds = 0;
  // How many CTAs of attention share each tile's keys, or going backward its queries.
  int splits = 1;

  // Whether a norm, or an activation's backward pass, runs inside a GEMM or attention. A linear
  // layer with no norm is fused if the GEMM, which takes in its activation or residual, is ours.
  [[nodiscard]] bool fused() const {
    return operation == Operation::kLinear ? ctas > 0 : path != Path::kUnfused;
  }

  // The kernel and its configuration, in words.
  [[nodiscard]] std::string kernel() const;
};

}  // namespace freenorm
