// The course of every public operation that is built on a GEMM: validate, plan, launch.
#pragma once

#include "host/gemm/problem.h"
#include "host/planner/remembered_choice.h"
#include "host/runtime/errors.h"
#include "host/validate/validate.h"

namespace freenorm::detail {

template <class Arguments>
Status plan_gemm_operation(const Arguments& arguments, Plan& plan) {
  return status_of([&] {
    validate(arguments, Purpose::kPlan);
    plan = remembered_choice(problem_of(arguments), arguments.request).plan;
  });
}

// `launch` gets a valid call that has something to compute, with its problem and the choice.
template <class Arguments, class Launch>
Status run_gemm_operation(const Arguments& arguments, Workspace workspace, Stream stream,
                          Launch launch) {
  return status_of([&] {
    validate(arguments, Purpose::kRun);
    const auto problem = problem_of(arguments);
    if (problem.empty()) {
      return;
    }
    const auto choice = remembered_choice(problem, arguments.request);
    validate(workspace, choice.plan.workspace_bytes);
    launch(arguments, problem, choice, workspace, stream);
  });
}

}  // namespace freenorm::detail
