// Costing every candidate takes up to tens of microseconds, and a call is planned once for its
// workspace and once to run. So each thread remembers its latest choices.
#pragma once

#include <deque>

#include "freenorm/plan.h"
#include "host/runtime/device_facts.h"

namespace freenorm::detail {

// The result of `choose` for the current device.
template <class Problem>
auto remembered_choice(const Problem& problem, const PlanRequest& request) {
  const DeviceFacts device = current_device_facts();
  struct Entry {
    Problem problem;
    DeviceFacts device;
    PlanRequest request;
    decltype(choose(problem, device, request)) choice;
  };
  constexpr std::size_t kRemembered = 16;
  thread_local std::deque<Entry> latest;
  for (const Entry& entry : latest) {
    if (entry.problem == problem && entry.device == device && entry.request == request) {
      return entry.choice;
    }
  }
  latest.push_front({problem, device, request, choose(problem, device, request)});
  if (latest.size() > kRemembered) {
    latest.pop_back();
  }
  return latest.front().choice;
}

}  // namespace freenorm::detail
