// The terms follow the kernels' structure. The constants are a least-squares fit of log time, over
// every candidate at random shapes on an H200. benchmarks/planner.py shows how well they choose.
// All times are in microseconds.
#include "host/cost_model.h"

#include <cmath>

namespace freenorm::detail {
namespace {

// The time of activities that overlap: close to the longest, and more where they are alike.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// How much dearer rows are to move when they do not start on a cache line.
struct Straddling {
  double on_sector;
  double off_sector;

  [[nodiscard]] double factor(std::int64_t columns) const {
    return columns % 64 == 0 ? 1 : columns % 16 == 0 ? on_sector : off_sector;
  }
};

double real(std::int64_t number) { return static_cast<double>(number); }

double operand_bytes(const Problem& problem) {
  return 2 * real(problem.m + problem.n) * real(problem.k);
}

double outputs(const Problem& problem) { return real(problem.m) * real(problem.n); }

namespace fused {

constexpr double kLaunch = 2.01;
constexpr double kClusterLaunch = 0.115;  // Times the root of the number of other CTAs.
constexpr double kCooperativeLaunch = 2.33;
constexpr double kIssueBlock = 0.144;
constexpr double kLoadLine = 0.000586;
constexpr double kMulticastFactor = 1.36;
constexpr double kWaitForClusterPeer = 0.00598;  // In every block.
constexpr double kEndTile = 0.275;
constexpr double kRejoinCluster = 0.209;  // After every tile.
constexpr double kPollEightPeers = 0.601;
// These four are for a tile of 128 x 256, and scale with the area.
constexpr double kMultiplyBlock = 0.571;
constexpr double kHold = 1.17;
constexpr double kStreamByte = 0.495;  // For each of Problem::stream_bytes.
constexpr double kStore = 0.484;
constexpr double kL2BytesPerMicrosecond = 11.3e6;
constexpr double kDramBytesPerMicrosecond = 3.49e6;
constexpr Straddling kStraddling{1.22, 1.87};

double area(TileShape tile) { return tile.rows * tile.columns / (128.0 * 256.0); }

double block_time(const Problem& problem, const FusedConfig& config) {
  const auto& [tile, transport, schedule] = config;
  const int along_axis = schedule.cluster_axis == ClusterAxis::kColumns ? tile.rows : tile.columns;
  const double shared_lines = schedule.cluster_size > 1 ? along_axis : 0;
  const double own_lines = tile.rows + tile.columns - shared_lines;
  const double straddling = kStraddling.factor(problem.k);
  const double l2_bytes =
      (own_lines + shared_lines / schedule.cluster_size) * kLineBytes * schedule.ctas();
  return overlapped(kMultiplyBlock * area(tile), kIssueBlock,
                    kLoadLine * (own_lines * straddling + shared_lines * kMulticastFactor),
                    l2_bytes * straddling / kL2BytesPerMicrosecond) +
         kWaitForClusterPeer * (schedule.cluster_size - 1);
}

double time(const Problem& problem, const FusedConfig& config) {
  const auto& [tile, transport, schedule] = config;
  const double blocks = real(ceil_div<std::int64_t>(problem.k, kBlockDepth));
  const double waves = ceil_div(schedule.row_tiles, schedule.band_height);
  const double straddling = kStraddling.factor(problem.n);
  const double polls = transport == Transport::kNone ? 0 : ceil_div(schedule.column_tiles, 8);

  const double multiply = blocks * block_time(problem, config);
  const double hold = kEndTile + (schedule.cluster_size > 1 ? kRejoinCluster : 0) +
                      area(tile) * (kHold + kStreamByte * problem.stream_bytes * straddling);
  const double steps =
      polls * kPollEightPeers + area(tile) * kStore * straddling * (1 + problem.addend_bytes);
  const double tiles =
      multiply + hold + (waves - 1) * (overlapped(multiply, blocks * kIssueBlock + steps) + hold);
  const double bytes =
      operand_bytes(problem) + outputs(problem) * (2 + problem.stream_bytes + problem.addend_bytes);
  return kLaunch + kClusterLaunch * std::sqrt(schedule.cluster_size - 1) +
         (transport == Transport::kGlobal ? kCooperativeLaunch : 0) +
         overlapped(tiles, bytes / kDramBytesPerMicrosecond) + steps;
}

}  // namespace fused

namespace unfused {

constexpr double kLaunches = 4.14;
constexpr double kSplitDepth = 0.0572;  // Times the root of K.
constexpr double kColumn = 0.000125;    // The norm's latency grows with a row's length.
constexpr double kFlopsPerMicrosecondPerSm = 804e6 / 132;
constexpr double kGemmBytesPerMicrosecond = 4.51e6;
constexpr double kNormBytesPerMicrosecond = 3.34e6;
constexpr Straddling kStraddling{1.11, 1.12};

double time(const Problem& problem, int sm_count) {
  const auto padded = [](std::int64_t extent) { return real(round_up<std::int64_t>(extent, 64)); };
  const double flops = 2 * padded(problem.m) * padded(problem.n) * real(problem.k);
  const double gemm =
      overlapped(flops * kStraddling.factor(problem.k) / (kFlopsPerMicrosecondPerSm * sm_count),
                 (operand_bytes(problem) + 4 * outputs(problem)) / kGemmBytesPerMicrosecond);
  const double norm_bytes =
      outputs(problem) * (4 + 2 + problem.stream_bytes + problem.addend_bytes);
  return kLaunches + kSplitDepth * std::sqrt(real(problem.k)) + gemm + kColumn * real(problem.n) +
         norm_bytes / kNormBytesPerMicrosecond;
}

}  // namespace unfused
}  // namespace

double fused_microseconds(const Problem& problem, const FusedConfig& config) {
  return fused::time(problem, config);
}

double unfused_microseconds(const Problem& problem, const DeviceFacts& device) {
  return unfused::time(problem, device.sm_count);
}

}  // namespace freenorm::detail
