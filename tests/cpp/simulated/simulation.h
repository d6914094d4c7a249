// A GPU that runs nothing, but fails the test if it is asked for what a real one would refuse.
//
// It stands in for the CUDA runtime, the tensor-map encoder and cuBLASLt's GEMM, and has the rules
// that their headers state. So the host's code runs anywhere, for any GPU, and at any size.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "../host/imagined_devices.h"

namespace freenorm::detail {

struct SimulatedGpu {
  const char* name;
  DeviceFacts facts;
};

constexpr DeviceFacts with_shared_kibibytes(DeviceFacts facts, int kibibytes) {
  facts.shared_bytes = kibibytes * 1024;
  return facts;
}

inline constexpr std::array<SimulatedGpu, 8> kSimulatedGpus{{
    {"H200", with_shared_kibibytes(kH200, 227)},
    {"Partition", with_shared_kibibytes(kPartition, 227)},
    {"NoClusters", with_shared_kibibytes(kNoClusters, 227)},
    {"FewSms", with_shared_kibibytes(kFewSms, 227)},
    {"A100", with_shared_kibibytes(kA100, 163)},
    {"L4", with_shared_kibibytes(gpu_of(8, 58), 99)},
    {"B200", with_shared_kibibytes(gpu_of(10, 148), 227)},
    {"Rtx5090", with_shared_kibibytes(gpu_of(12, 170), 99)},
}};

inline constexpr int kH200Index = 0;
inline constexpr int kA100Index = 4;

struct SimulatedLaunch {
  std::int64_t ctas;
  bool holds_whole_sms;  // No two of its CTAs fit in an SM's shared memory.
  int cluster_size = 1;
  bool is_programmatic = false;
};

// While it lives, one of kSimulatedGpus is the current device.
class Simulation {
 public:
  explicit Simulation(int device) : device_(device) { current = this; }
  ~Simulation() { current = nullptr; }
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  static inline Simulation* current = nullptr;

  // An address with no memory behind it, so the host cannot read a tensor unnoticed.
  void* allocate(std::int64_t bytes, int misalignment = 0);

  // Whether one allocation has all these bytes.
  [[nodiscard]] bool owns(const void* data, std::uint64_t bytes) const;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] const DeviceFacts& facts() const { return kSimulatedGpus.at(device_).facts; }

  // Like cudaDeviceReset, gives the device a new context, in which no kernel has its attributes.
  void reset_device() const;

  // A stream in a new green context, which has only the SMs and the clusters of `share`.
  [[nodiscard]] static Stream green_stream(const DeviceFacts& share);
  // Another stream in the same context.
  [[nodiscard]] static Stream sibling_of(Stream stream);

  Site site;  // Where a RandomCaller makes its calls. All work must go to this stream.

  // The calls so far.
  int launches = 0;                      // Of kernels, cuBLASLt's among them.
  std::vector<SimulatedLaunch> kernels;  // Only ours.
  std::vector<int> cublas_sm_targets;
  int attributes_set = 0;
  int heuristics_asked = 0;
  int occupancy_queries = 0;
  int context_queries = 0;  // Of any stream but the default.

 private:
  int device_;
  std::uintptr_t next_ = std::uintptr_t{1} << 56;
  std::map<std::uintptr_t, std::uintptr_t> ends_;  // Of each allocation, by its start.
};

}  // namespace freenorm::detail
