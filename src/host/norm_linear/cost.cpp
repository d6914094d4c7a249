// The cost model of norm_linear. See cost_terms.h.
#include "host/norm_linear/cost.h"

#include <algorithm>
#include <limits>

#include "host/planner/cost_terms.h"

namespace freenorm::detail {
namespace {

constexpr Straddling kLoadStraddling{1.05, 1.56};  // Applies to the lazy and decode kernels.

double weight_bytes(const NormLinearProblem& problem) {
  return 2 * real(problem.n()) * real(problem.k);
}

namespace lazy {

constexpr double kLaunch = 2.63;
constexpr double kFoldLaunch = 2.79;
constexpr double kFoldBytesPerMicrosecond = 2.73e6;
constexpr double kLoadLine = 0.000474;
constexpr double kL2BytesPerMicrosecond = 9.91e6;
// The costs from kIssueKBlock to kStorePanel are a warp's own time, which its neighbours' MMAs can
// hide.
constexpr double kIssueKBlock = 0.108;
constexpr double kMeasureRms = 0.198;
constexpr double kMeasureLayer = 0.254;
constexpr double kStorePanel = 0.312;
constexpr double kExposedMeasure = 0.229;  // The share of measuring that MMAs do not hide.
constexpr double kEndTile = 0.00596;
// kMultiplyKBlock, kHold and kTerms are for a tile of 128 x 256, and scale with the area.
constexpr double kMultiplyKBlock = 0.659;
constexpr double kHold = 0.118;
constexpr double kTerms = 0.419;
constexpr double kL2Bytes = 146e6;
constexpr double kDramBytesPerMicrosecond = 4.32e6;
constexpr double kDramEnergyBytesPerMicrosecond =
    27.7e6;  // Traffic takes power from the tensor cores.

double dram_bytes(std::int64_t m, const NormLinearProblem& problem, const GemmConfig& config) {
  const TileShape tile = config.tile;
  const TileSchedule& schedule = config.schedule;
  const double n = real(problem.n());
  const double row_bytes = 2 * real(problem.k);
  const double wave_rows = schedule.wave_height * tile.rows;
  const auto reads = [&](int times, double columns_between) {
    const double bytes_between =
        (wave_rows + columns_between) * row_bytes + 2 * wave_rows * columns_between;
    return 1 + (times - 1) * miss_rate(bytes_between, kL2Bytes);
  };
  const double x_reads = reads(ceil_div(schedule.column_tiles, schedule.wave_width),
                               schedule.wave_width * tile.columns);
  const double weight_reads = reads(ceil_div(schedule.row_tiles, schedule.wave_height), n);
  return (real(m) * x_reads + n * weight_reads) * row_bytes + 2 * real(m) * n;
}

double time(std::int64_t m, const NormLinearProblem& problem, const GemmConfig& config,
            double measure_k_block) {
  const TileShape tile = config.tile;
  const TileSchedule& schedule = config.schedule;
  const double k_blocks = real(ceil_div<std::int64_t>(problem.k, kBlockK));
  // Multicast has been seen to gain only where lines straddle.
  const double lines = tile.rows + tile.columns +
                       (kLoadStraddling.factor(problem.k) - 1) *
                           (tile.rows + real(tile.columns) / schedule.cluster_size);
  const double k_block = overlapped(kMultiplyKBlock * area(tile), kLoadLine * lines,
                                    lines * kLineBytes * schedule.ctas() / kL2BytesPerMicrosecond);
  const double store = kStorePanel * tile.panels();
  const double hold = kEndTile + area(tile) * (kHold + (problem.has_terms ? kTerms : 0));
  const auto tile_time = [&](double measure, double epilogue_steps) {
    return overlapped(k_blocks * (k_block + kExposedMeasure * area(tile) * measure),
                      k_blocks * (kIssueKBlock + measure) + epilogue_steps) +
           hold;
  };
  const double down = ceil_div(schedule.row_tiles, schedule.wave_height);
  const double across = ceil_div(schedule.column_tiles, schedule.wave_width);
  const double tiles = tile_time(measure_k_block, 0) +
                       (down - 1) * tile_time(measure_k_block, store) +
                       down * (across - 1) * tile_time(0, store) + store;
  const double bytes = dram_bytes(m, problem, config);
  return kLaunch + overlapped(tiles + bytes / kDramEnergyBytesPerMicrosecond,
                              bytes / kDramBytesPerMicrosecond);
}

}  // namespace lazy

namespace decode {

constexpr double kLaunch = 0.908;
constexpr double kStart = 1.67;
constexpr double kExchangeSplit = 0.0419;
constexpr double kExchange = 0.732;
// A warpgroup's time for a K-block, which is longer with more rows, wider tiles, or a first pass.
constexpr double kKBlock = 0.199;
constexpr double kAllRows = 0.147;
constexpr double kBox = 0.21;
constexpr double kMeasureKBlock = 0.29;
// A first pass also costs more with wider tiles. kMeasureWide and kMeasureWideKBlock are for the
// widest tile.
constexpr double kMeasureWide = 1.47;
constexpr double kMeasureWideKBlock = 0.356;
constexpr double kSumAllRows = 2.71;  // For the widest tile.
constexpr double kSumSplit = 0.165;
constexpr double kSmBytesPerMicrosecond = 78.8e3;
constexpr double kDramBytesPerMicrosecond = 3.47e6;

double time(const NormLinearProblem& problem, const DecodeShape& shape, const DeviceFacts& device) {
  const int tiles = problem.gemm_columns(shape.columns).column_tiles();
  const double warpgroup_k_blocks = ceil_div(shape.slice_k_blocks(), DecodeShape::kWarpGroups);
  const double rows = real(shape.x_box_rows()) / DecodeShape::kMaxRows;
  const double width = real(shape.columns) / DecodeShape::kMaxColumns;
  const double measure =
      kExchange + kExchangeSplit * (shape.splits - 1) + kMeasureWide * width +
      warpgroup_k_blocks * (kMeasureKBlock + kAllRows * rows + kMeasureWideKBlock * width);
  const double multiply =
      warpgroup_k_blocks * (kKBlock + kAllRows * rows + kBox * ceil_div(shape.columns, kBoxRows));
  const double load = shape.slice_k_blocks() * shape.weight_box_bytes() *
                      kLoadStraddling.factor(problem.k) / kSmBytesPerMicrosecond;
  const double sum = kSumAllRows * rows * width + kSumSplit * (shape.splits - 1);
  const double cta = kStart + overlapped((shape.measures_first() ? measure : 0) + multiply, load);
  const double waves = ceil_div(tiles, device.resident_clusters[shape.splits]);
  return kLaunch + sum +
         overlapped(waves * cta + (waves - 1) * sum,
                    weight_bytes(problem) / kDramBytesPerMicrosecond);
}

}  // namespace decode

namespace norm_then_gemm {

constexpr double kLaunch = 2.18;  // Paid for each kernel.
constexpr double kNormColumn = 8.16e-05;
constexpr double kNormBytesPerMicrosecond = 4.06e6;
constexpr double kSplitK = 0.0442;  // Multiplied by the root of K.
constexpr double kFlopsPerMicrosecondPerSm = 4.65e6;
constexpr double kGemmBytesPerMicrosecond = 4.24e6;
constexpr Straddling kStraddling{1.04, 1.23};

double cublas_time(const NormLinearProblem& problem, std::int64_t n, int sm_count) {
  const double outputs = real(problem.m) * real(n);
  const double product_bytes = outputs * (problem.second_pass == SecondPass::kFromFp32 ? 4 : 2);
  const double gemm = overlapped(
      padded_flops(problem.m, problem.k, n) * kStraddling.factor(problem.k) /
          (kFlopsPerMicrosecondPerSm * sm_count),
      (2 * real(problem.m + n) * real(problem.k) + product_bytes) / kGemmBytesPerMicrosecond);
  const double second_pass = kLaunch + (product_bytes + 2 * outputs) / kNormBytesPerMicrosecond;
  return kLaunch + kSplitK * std::sqrt(real(problem.k)) + gemm +
         (problem.second_pass == SecondPass::kNone ? 0 : second_pass);
}

// The time of a gate as a pass of its own, which reads two products and writes one.
double gate_time(const NormLinearProblem& problem) {
  const double bytes = 3 * real(problem.m) * real(problem.n());
  return problem.is_gated ? kLaunch + bytes / kNormBytesPerMicrosecond : 0;
}

}  // namespace norm_then_gemm
}  // namespace

double lazy_microseconds(const NormLinearProblem& problem, const GemmConfig& config) {
  using namespace lazy;
  const double fold = kFoldLaunch + 2 * weight_bytes(problem) / kFoldBytesPerMicrosecond;
  return (problem.needs_fold ? fold : 0) +
         time(problem.m, problem, config, problem.subtracts_mean ? kMeasureLayer : kMeasureRms);
}

double decode_microseconds(const NormLinearProblem& problem, const DecodeShape& shape,
                           const DeviceFacts& device) {
  constexpr double kDoubt = 1.08;  // The estimates of a first pass err more than a Margin covers.
  return (shape.measures_first() ? kDoubt : 1) * decode::time(problem, shape, device);
}

double norm_microseconds(const NormLinearProblem& problem) {
  using namespace norm_then_gemm;
  const double bytes = real(problem.m) * real(problem.k) * (problem.x_element_bytes + 2);
  return problem.skips_norm
             ? 0
             : kLaunch + kNormColumn * real(problem.k) + bytes / kNormBytesPerMicrosecond;
}

double microseconds_to_beat_cublas(const NormLinearProblem& problem, const DeviceFacts& device) {
  constexpr Margin kMargin{0.93, 0.8};
  // kSlimMargin applies in two cases. With no norm, only two GEMMs are compared. With a gate,
  // cuBLASLt needs workspace for a row batch.
  constexpr double kSlimMargin = 0.95;
  if (!problem.suits_cublas) {
    return std::numeric_limits<double>::infinity();
  }
  double total = norm_microseconds(problem) + norm_then_gemm::gate_time(problem);
  double margin = narrow_margin(problem.m, problem.n());
  for (const std::int64_t n : problem.widths) {
    total += norm_then_gemm::cublas_time(problem, n, device.sm_count);
    margin = std::min(margin, kMargin.at(problem.k, n));
  }
  return (problem.skips_norm || problem.is_gated ? kSlimMargin : margin) * total;
}

double plain_microseconds(std::int64_t m, const NormLinearProblem& problem,
                          const GemmConfig& config) {
  return lazy::time(m, problem, config, 0);
}

}  // namespace freenorm::detail
