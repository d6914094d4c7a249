// How a call will run, and how to constrain that choice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace freenorm {

enum class Path : std::uint8_t {
  kFastest,  // As a request only: any path below.
  kFused,    // As a request only: any path below but kUnfused.
  kOneTile,  // linear_norm, a backward GEMM or attention, fused; no statistics are exchanged.
  kCluster,  // The same; a row's tiles exchange statistics through distributed shared memory.
  kGlobal,   // The same; a row's tiles exchange statistics through global memory.
  kUnfused,  // A GEMM and the streaming norm.
  kLazy,     // norm_linear, fused; the GEMM measures x as it passes.
  kDecode,   // norm_linear, fused, for up to 64 rows.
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
};

// Limits on the planner. Zero leaves a number free.
//
// With kUnfused, `tile_rows` asks norm_linear for our GEMM in place of cuBLASLt's. That is only a
// preference: a GPU or a layout that our GEMM cannot take gets cuBLASLt's.
struct PlanRequest {
  Path path = Path::kFastest;
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster_size = 0;
  int sm_count = 0;  // Plan for this many SMs, such as a share of the device.
  int band_width = 0;

  bool operator==(const PlanRequest&) const = default;
};

struct Plan {
  Path path = Path::kUnfused;
  int tile_rows = 0;  // This and the next three are zero where the GEMM is cuBLASLt's.
  int tile_columns = 0;
  int cluster_size = 0;
  int ctas = 0;
  std::size_t workspace_bytes = 0;
  const char* reason = "";        // Why this path was chosen. A string literal.
  int band_width = 0;             // How many CTAs of a GEMM work side by side on the same rows.
  bool norm_comes_first = false;  // On the unfused path.
  Operation operation = Operation::kForward;
  bool has_long_keys = false;  // Attention's kernel loops over blocks of keys.

  [[nodiscard]] bool fused() const { return path != Path::kUnfused; }

  // The kernel and its configuration, in words.
  [[nodiscard]] std::string kernel() const;
};

}  // namespace freenorm
