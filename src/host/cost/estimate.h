// Puts the estimated time of a planner's choice into its plan.
#pragma once

#include <cmath>

#include "host/cost/model.h"
#include "host/planner/planning.h"

namespace freenorm::detail {

// The problem's own planner.h declares `choose`, and its cost.h the `time_of` a choice.
template <class Problem>
auto choose_with_estimate(const Problem& problem, const DeviceFacts& whole_device,
                          const PlanRequest& request) {
  auto choice = choose(problem, whole_device, request);
  if (!problem.empty()) {
    const DeviceFacts device = as_requested(whole_device, request);
    const double cycles = time_of(problem, choice, CostModel{device});
    // A product with no rows has no finite time, and neither has one that cuBLASLt would refuse.
    choice.plan.microseconds =
        std::isfinite(cycles) ? 1000 * cycles / device.hardware.clock_khz : 0;
  }
  return choice;
}

}  // namespace freenorm::detail
