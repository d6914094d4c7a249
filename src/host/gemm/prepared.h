// What `prepare` gives for an operation that is built on a GEMM.
#pragma once

#include <tuple>
#include <utility>

#include "host/cost/estimate.h"
#include "host/planner/operation.h"
#include "host/runtime/device_facts.h"
#include "host/runtime/recent_results.h"

namespace freenorm::detail {

template <class Problem, class Choice>
struct PreparedGemm : Choice {
  Problem problem;

  // Calls the problem's own `choose` for the site's device. That costs every candidate, which
  // takes up to tens of microseconds, so each thread remembers its latest choices. Running an empty
  // problem needs no choice, and no GPU.
  static PreparedGemm of(Problem problem, const PlanRequest& request, Purpose purpose,
                         const Site& site) {
    if (purpose == Purpose::kRun && problem.empty()) {
      return {{}, std::move(problem)};
    }
    thread_local RecentResults<std::tuple<Problem, DeviceFacts, PlanRequest>, Choice> choices;
    const DeviceFacts device = site.device();
    const Choice choice = choices.get(std::tie(problem, device, request), [&] {
      return choose_with_estimate(problem, device, request);
    });
    return {choice, std::move(problem)};
  }
};

}  // namespace freenorm::detail
