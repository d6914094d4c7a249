// Replays a file of collect.py's timings through the planner, with no GPU.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "freenorm/plan.h"
#include "host/cost/model.h"
#include "timed_call.h"

namespace freenorm::detail {

// One of the planner's candidates for a call.
struct Way {
  Plan plan;
  std::function<double(const CostModel&)> estimate;  // In cycles.
};

// Throws if nothing satisfies the request.
Way way_of(const TimedCall& call, const DeviceFacts& device, const PlanRequest& request);

struct TimedWay : Way {
  double cycles;
};

struct TimedWays {
  TimedCall call;
  std::vector<TimedWay> ways;  // A sample of the candidates, with the unfused path among them.
};

struct Timings {
  DeviceFacts device;
  std::vector<TimedWays> calls;
  int left_out = 0;  // The timings of ways that the planner no longer has.
};

// Throws if the file is missing or malformed.
Timings read_timings(const std::filesystem::path& path);

// A call's regret is how much longer its way with the least estimate took than its fastest way, as
// a share of that. Only the ways that were timed take part, in both roles.
struct Regret {
  int calls;
  double mean;
  double percentile_95;
  double worst;
  // The share of the calls for which the planner, with its compiled parameters and a free choice,
  // takes a way that was timed. For those, the regret is that of the very plan.
  double timed_share;
};

// The regret over the calls that are kept from the fit.
Regret held_out_regret(const Timings& timings, const CostParameters& parameters);

}  // namespace freenorm::detail
