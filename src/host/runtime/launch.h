// Tensor maps, and launches of kernels that run in clusters.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <optional>

#include "device/launch_config.h"
#include "freenorm/attention.h"

namespace freenorm::detail {

// How much a miss brings into L2. Two lines gain a GEMM up to 2%, and lose the decode kernel 7%.
enum class Promotion : std::uint8_t { kOneLine, kTwoLines };

// Describes a row-major matrix to TMA, in swizzled boxes of `box_rows` lines.
CUtensorMap tensor_map(const ConstMatrix& matrix, int box_rows,
                       Promotion promotion = Promotion::kTwoLines);

CUtensorMap tensor_map(const ConstHeads& heads, int box_rows);

// A map for boxes of 64 rows that Panel::write_interleaved has filled. No box may pass the last
// row. The columns are heads, and a box is clipped at the end of its own.
CUtensorMap interleaved_map(const ConstMatrix& matrix, std::int64_t head_size);

template <class View>
CUtensorMap optional_map(const std::optional<View>& view, int box_rows) {
  return view ? tensor_map(*view, box_rows) : CUtensorMap{};
}

class Launcher {
 public:
  // Throws if `function` is null.
  Launcher(const void* function, int threads, int shared_bytes);

  // How many clusters of this size the stream's context has room for, which may be none.
  [[nodiscard]] int resident_clusters(int cluster_size, Stream stream) const;

  // Launches with PDL.
  void launch(int ctas, int cluster_size, void** arguments, Stream stream) const;

 private:
  [[nodiscard]] Grid grid(int ctas, int cluster_size, LaunchMode mode) const;

  const void* function_;
  int threads_;
  int shared_bytes_;
};

}  // namespace freenorm::detail
