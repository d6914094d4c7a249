// The cost model of linear_norm. See cost_terms.h.
#include "host/linear_norm/cost.h"

#include <algorithm>

#include "host/planner/cost_terms.h"

namespace freenorm::detail {
namespace {

double operand_bytes(const LinearNormProblem& problem) {
  return 2 * real(problem.m + problem.n) * real(problem.k);
}

double outputs(const LinearNormProblem& problem) { return real(problem.m) * real(problem.n); }

namespace fused {

constexpr double kLaunch = 2.48;
constexpr double kClusterLaunch = 0.135;  // Multiplied by the root of the number of other CTAs.
constexpr double kFormGroups = 2.41;
constexpr double kIssueKBlock = 0.142;
constexpr double kLoadLine = 0.000409;
constexpr double kMulticastFactor = 0.431;
constexpr double kWaitForClusterPeer = 0.00418;  // Paid in every K-block.
constexpr double kPairFactor = 1.04;
constexpr double kLoneWarpGroupFactor = 1.3;  // No other warpgroup's MMAs fill a lone one's gaps.
constexpr double kEndTile = 0.632;
constexpr double kRejoinCluster = 0.0193;  // Paid after every tile.
constexpr double kPollEightPeers = 0.47;
// The costs from kMultiplyKBlock to kBackwardGain are for a tile of 128 x 256, and scale with the
// area.
constexpr double kMultiplyKBlock = 0.588;
constexpr double kHold = 1.15;
constexpr double kStreamByte = 0.303;  // Paid for each of the problem's stream_bytes.
constexpr double kStore = 0.431;
constexpr double kBackwardStore = 0.69;
constexpr double kBackwardGain = 0.645;
constexpr double kL2Bytes = 15e6;
constexpr double kL2BytesPerMicrosecond = 10.6e6;
constexpr double kDramBytesPerMicrosecond = 3.61e6;
constexpr Straddling kStraddling{1.21, 1.81};

// What a CTA's lines of one operand cost in each K-block, counted in lines that do not straddle.
struct Lines {
  double into_sm;
  double out_of_l2;
};

Lines lines_of(int count, std::int64_t row_length, int sharers) {
  const double lines = count * kStraddling.factor(row_length);
  return {sharers > 1 ? count * kMulticastFactor : lines, lines / sharers};
}

double k_block_time(const LinearNormProblem& problem, const GemmConfig& config) {
  const auto& [tile, schedule] = config;
  const int stack = schedule.stack_height();
  const Lines x = lines_of(tile.rows, problem.k, schedule.cluster_size / stack);
  const Lines weight =
      lines_of(tile.columns, problem.weight_transposed ? problem.n : problem.k, stack);
  // L2 has been seen to keep up with the largest tile, unless that is ragged or straddles.
  const bool keeps_up =
      area(tile) == 1 && kStraddling.factor(problem.k) == 1 && problem.n % tile.columns == 0;
  const double l2_bytes =
      keeps_up ? 0 : (x.out_of_l2 + weight.out_of_l2) * kLineBytes * schedule.ctas();
  const double multiply =
      kMultiplyKBlock * area(tile) * (tile.consumer_warpgroups() == 1 ? kLoneWarpGroupFactor : 1);
  return overlapped(multiply, kIssueKBlock, kLoadLine * (x.into_sm + weight.into_sm),
                    l2_bytes / kL2BytesPerMicrosecond) +
         kWaitForClusterPeer * (schedule.cluster_size - 1);
}

double time(const LinearNormProblem& problem, const LinearNormFusedConfig& config) {
  const auto& [tile, schedule] = static_cast<const GemmConfig&>(config);
  const Transport transport = config.transport;
  const double k_blocks = real(ceil_div<std::int64_t>(problem.k, kBlockK));
  const double waves = ceil_div(schedule.row_tiles, schedule.wave_height);
  const double straddling = kStraddling.factor(problem.n);
  const double polls = transport == Transport::kNone ? 0 : ceil_div(schedule.column_tiles, 8);

  const double multiply = k_blocks * k_block_time(problem, config);
  const double gain = problem.has_gain ? kBackwardGain : 0;
  const double hold = kEndTile + (schedule.cluster_size > 1 ? kRejoinCluster : 0) +
                      area(tile) * (kHold + gain + kStreamByte * problem.stream_bytes * straddling);
  const double store = problem.is_backward ? kBackwardStore : kStore;
  const double epilogue_steps =
      polls * kPollEightPeers + area(tile) * store * straddling * (1 + problem.addend_bytes);
  const double tiles =
      multiply + hold +
      (waves - 1) * (overlapped(multiply, k_blocks * kIssueKBlock + epilogue_steps) + hold);
  // Every wave reads the weights.
  const double weight_bytes = 2 * real(problem.n) * real(problem.k);
  const double bytes = operand_bytes(problem) +
                       (waves - 1) * weight_bytes * miss_rate(weight_bytes, kL2Bytes) +
                       outputs(problem) * (2 + problem.stream_bytes + problem.addend_bytes);
  return kLaunch + kClusterLaunch * std::sqrt(schedule.cluster_size - 1) +
         (transport == Transport::kGlobal ? kFormGroups : 0) +
         (schedule.stack_height() > 1 ? kPairFactor : 1) *
             overlapped(tiles, bytes / kDramBytesPerMicrosecond) +
         epilogue_steps;
}

// The time of the second pass for an fp32 output. This estimate is reliable, so no margin applies
// to it.
double pass_time(const LinearNormProblem& problem) {
  constexpr double kBytes = 2 + 4 + 4;
  constexpr double kBytesPerMicrosecond = 4.2e6;
  return problem.has_fp32_output ? kLaunch + outputs(problem) * kBytes / kBytesPerMicrosecond : 0;
}

}  // namespace fused

namespace unfused {

constexpr double kLaunches = 4.65;
constexpr double kBackwardLaunches = 6.29;
constexpr double kSplitK = 0.0427;    // Multiplied by the root of K.
constexpr double kColumn = 2.95e-05;  // The norm's latency grows with a row's length.
constexpr double kFlopsPerMicrosecondPerSm = 5.93e6;
constexpr double kGemmBytesPerMicrosecond = 4.47e6;
constexpr double kNormBytesPerMicrosecond = 3.58e6;
constexpr Straddling kStraddling{1.05, 1.11};

double time(const LinearNormProblem& problem, int sm_count) {
  const double flops = padded_flops(problem.m, problem.k, problem.n);
  const double gemm =
      overlapped(flops * kStraddling.factor(problem.k) / (kFlopsPerMicrosecondPerSm * sm_count),
                 (operand_bytes(problem) + 4 * outputs(problem)) / kGemmBytesPerMicrosecond);
  const double norm_bytes =
      outputs(problem) * (4 + 2 + problem.stream_bytes + problem.addend_bytes);
  const double norm =
      (problem.is_backward ? kBackwardLaunches : kLaunches) + norm_bytes / kNormBytesPerMicrosecond;
  return kSplitK * std::sqrt(real(problem.k)) + gemm + kColumn * real(problem.n) + norm;
}

}  // namespace unfused

}  // namespace

double fused_microseconds(const LinearNormProblem& problem, const LinearNormFusedConfig& config) {
  LinearNormProblem gemm = problem;
  gemm.addend_bytes = problem.has_fp32_output ? 0 : problem.addend_bytes;
  return fused::time(gemm, config);
}

double microseconds_to_beat_cublas(const LinearNormProblem& problem, const DeviceFacts& device) {
  constexpr Margin kMargin{.on_lines = 0.91, .straddling = 0.8};
  return std::min(kMargin.at(problem.k, problem.n), narrow_margin(problem.m, problem.n)) *
         (unfused::time(problem, device.sm_count) - fused::pass_time(problem));
}

}  // namespace freenorm::detail
