// How a call will run, and how to constrain that choice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace freenorm {

enum class Path : std::uint8_t {
  kFastest,  // As a request only: any path below.
  kFused,    // As a request only: any path below but kUnfused.
  kOneTile,  // Fused; one tile spans a row.
  kCluster,  // Fused; a row's tiles exchange statistics through distributed shared memory.
  kGlobal,   // Fused; a row's tiles exchange statistics through global memory.
  kUnfused,  // cuBLASLt, then the streaming norm.
};

// Limits on the planner. Zero leaves a number free.
struct PlanRequest {
  Path path = Path::kFastest;
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster_size = 0;
  int sm_count = 0;  // Plan for this many SMs, such as a share of the device.
};

struct Plan {
  Path path = Path::kUnfused;
  int tile_rows = 0;  // This and the next three are zero on the unfused path.
  int tile_columns = 0;
  int cluster_size = 0;
  int ctas = 0;
  std::size_t workspace_bytes = 0;
  const char* reason = "";  // Why this path was chosen. A string literal.

  [[nodiscard]] bool fused() const { return path != Path::kUnfused; }

  // The kernel and its configuration, in words.
  [[nodiscard]] std::string kernel() const;
};

}  // namespace freenorm
