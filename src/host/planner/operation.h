// The course of every operation that has a plan. The operation's own operation.h overloads:
//
//   validate(arguments, purpose)   Checks the arguments. It needs no CUDA.
//   prepare(arguments, purpose, site)
//                                  Validates, and plans for the site's SMs. The result has a member
//                                  `plan`, and all else that the launch needs.
//   launch(arguments, prepared, workspace, site)
//                                  Enqueues the kernels, in a workspace of the plan's size.
//
// All three throw Error. The public functions are the two below. A caller that allocates the
// workspace itself, as the PyTorch binding does, calls `prepare` and `launch`, and so plans once.
#pragma once

#include "freenorm/plan.h"
#include "host/runtime/device_facts.h"
#include "host/runtime/errors.h"
#include "host/validate/checker.h"

namespace freenorm::detail {

template <class Arguments>
Status plan_operation(const Arguments& arguments, Plan& plan, Stream stream) {
  return status_of([&] { plan = prepare(arguments, Purpose::kPlan, {stream}).plan; });
}

template <class Arguments>
Status run_operation(const Arguments& arguments, Workspace workspace, Stream stream) {
  return status_of([&] {
    const auto prepared = prepare(arguments, Purpose::kRun, {stream});
    validate(workspace, prepared.plan.workspace_bytes);
    launch(arguments, prepared, workspace, Site{stream});
  });
}

}  // namespace freenorm::detail
