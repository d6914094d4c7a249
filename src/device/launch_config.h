// How a kernel is launched.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

namespace freenorm::detail {

enum class LaunchMode : std::uint8_t {
  kInOrder,
  // Programmatic dependent launch (PDL). The kernel may start before the previous one ends, so it
  // must call cudaGridDependencySynchronize.
  kProgrammatic,
};

// The shape and the mode of a launch. Clusters and PDL need Hopper.
struct Grid {
  dim3 ctas;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_size = 0;  // The CTAs of a cluster along x, or zero for no clusters.
  LaunchMode mode = LaunchMode::kInOrder;
};

// Owns the attributes that the runtime's struct points to.
class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, cudaStream_t stream)
      : config_{.gridDim = grid.ctas,
                .blockDim = grid.threads,
                .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                .stream = stream,
                .attrs = nullptr,
                .numAttrs = 0} {
    if (grid.cluster_size > 0) {
      add(cudaLaunchAttributeClusterDimension,
          {.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1}});
    }
    if (grid.mode == LaunchMode::kProgrammatic) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization,
          {.programmaticStreamSerializationAllowed = 1});
    }
  }

  [[nodiscard]] const cudaLaunchConfig_t* get() {
    config_.attrs = attributes_.data();
    return &config_;
  }

 private:
  void add(cudaLaunchAttributeID id, cudaLaunchAttributeValue value) {
    attributes_.at(config_.numAttrs++) = {.id = id, .pad = {}, .val = value};
  }

  std::array<cudaLaunchAttribute, 2> attributes_ = {};
  cudaLaunchConfig_t config_;
};

}  // namespace freenorm::detail
