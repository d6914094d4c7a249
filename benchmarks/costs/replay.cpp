// Reads collect.py's files, and measures the regret of the planner's choices in them.
#include "replay.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "host/activation_backward/cost.h"
#include "host/linear_norm/cost.h"
#include "host/norm_linear/cost.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {
namespace {

// Reads the fields of a line of a CSV file in turn.
class Fields {
 public:
  explicit Fields(const std::string& line) : line_(line) {}

  std::string next() {
    std::string field;
    if (!std::getline(line_, field, ',')) {
      throw std::runtime_error("too few fields in the line '" + line_.str() + "'");
    }
    return field;
  }

  template <class... Integers>
  void read(Integers&... integers) {
    ((integers = static_cast<Integers>(std::stoll(next()))), ...);
  }

 private:
  std::istringstream line_;
};

DeviceFacts read_device(Fields fields) {
  DeviceFacts device{.major = 9};
  auto& [sms, clock_khz, memory_clock_khz, memory_bus_bits, l2_bytes] = device.hardware;
  fields.next();  // The name.
  fields.read(sms, clock_khz, memory_clock_khz, memory_bus_bits, l2_bytes);
  for (int& clusters : std::span(device.resident_clusters).subspan(1)) {
    fields.read(clusters);
  }
  device.sm_count = sms;
  device.most_peers = DeviceFacts::peers_within(sms);
  return device;
}

void add_timing(Fields fields, Timings& timings) {
  TimedCall call;
  fields.read(call.operation, call.m, call.k, call.n, call.linears, call.norm, call.has_gain,
              call.has_shift, call.has_bias, call.activation, call.is_gated, call.saves,
              call.residual_bytes, call.returns_sum, call.has_post_residual, call.is_transposed);
  PlanRequest request;
  fields.read(request.path, request.tile_rows, request.tile_columns, request.cluster_size,
              request.sm_count, request.band_width);
  const double cycles = std::stod(fields.next()) * timings.device.hardware.clock_khz / 1000;
  // A free choice does not say what ran, and the planner takes a wide cluster only on request.
  if (request.path == Path::kFastest || request.cluster_size > kPortableClusterSize) {
    return;
  }
  const Status status = status_of([&] {
    const TimedWay way{way_of(call, timings.device, request), cycles};
    if (timings.calls.empty() || timings.calls.back().call != call) {
      timings.calls.push_back({call, {}});
    }
    timings.calls.back().ways.push_back(way);
  });
  timings.left_out += status.ok() ? 0 : 1;
}

double regret_of(const TimedWays& timed, const CostModel& model) {
  const auto chosen = std::ranges::min_element(
      timed.ways, {}, [&](const TimedWay& way) { return way.estimate(model); });
  return chosen->cycles / std::ranges::min_element(timed.ways, {}, &TimedWay::cycles)->cycles - 1;
}

bool is_plan_timed(const TimedWays& timed, const DeviceFacts& device) {
  const Plan plan = way_of(timed.call, device, {}).plan;
  return std::ranges::any_of(timed.ways, [&](const TimedWay& way) {
    return way.plan.kernel() == plan.kernel() && way.plan.band_width == plan.band_width;
  });
}

}  // namespace

Way way_of(const TimedCall& call, const DeviceFacts& device, const PlanRequest& request) {
  return std::visit(
      [&](const auto& problem) {
        const auto choice = choose(problem, device, request);
        return Way{choice.plan, [problem, choice](const CostModel& model) {
                     return time_of(problem, choice, model);
                   }};
      },
      problem_of(call));
}

Timings read_timings(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    lines.push_back(line);
  }
  // The device's table has a header and a row. After an empty line comes the timings' header.
  constexpr std::size_t kFirstTiming = 4;
  if (lines.size() <= kFirstTiming) {
    throw std::runtime_error(path.string() + " is missing, or has no timings");
  }
  Timings timings{read_device(Fields(lines[1])), {}};
  for (const std::string& line : std::span(lines).subspan(kFirstTiming)) {
    add_timing(Fields(line), timings);
  }
  return timings;
}

Regret held_out_regret(const Timings& timings, const CostParameters& parameters) {
  std::vector<double> regrets;
  double timed_plans = 0;
  for (const TimedWays& timed : timings.calls) {
    if (timed.call.is_held_out()) {
      regrets.push_back(regret_of(timed, {timings.device, parameters}));
      timed_plans += is_plan_timed(timed, timings.device) ? 1 : 0;
    }
  }
  if (regrets.empty()) {
    return {};
  }
  std::ranges::sort(regrets);
  const auto calls = static_cast<int>(regrets.size());
  return {.calls = calls,
          .mean = std::reduce(regrets.begin(), regrets.end()) / calls,
          .percentile_95 = regrets[ceil_div(95 * calls, 100) - 1],
          .worst = regrets.back(),
          .timed_share = timed_plans / calls};
}

}  // namespace freenorm::detail
