// What every operator does between its tensors and the core.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <string>
#include <utility>

#include "host/planner/operation.h"
#include "torch/operands.h"

namespace freenorm::detail {

// Turns a free request into one for a path whose CTAs need not all be resident, if there is one.
template <class Arguments>
bool avoid_whole_grid(Arguments& arguments) {
  if constexpr (requires { arguments.request; }) {
    constexpr bool kIsAttention = requires { arguments.norms; };
    const PlanRequest without{.path = kIsAttention ? Path::kCluster : Path::kUnfused};
    return std::exchange(arguments.request, without).path == Path::kFastest;
  } else {
    return false;
  }
}

// One call of an operator, on the device of its input.
class Call : public Operands {
 public:
  Call(const Tensor& input, Purpose purpose, const char* name)
      : Operands(input, purpose, name), guard_(device_index()) {}

  // Runs the operation that takes these arguments or, for Purpose::kPlan, only plans it.
  template <class Arguments>
  void submit(Arguments arguments) {
    Status status = attempt(arguments);
    if (status.code == StatusCode::kLaunchRefused && avoid_whole_grid(arguments) &&
        plan_operation(arguments, plan_).ok()) {
      status = attempt(arguments);
    }
    raise_unless_ok(status);
  }

  [[nodiscard]] Stream stream() const;
  [[nodiscard]] const Plan& plan() const { return plan_; }

 private:
  template <class Arguments>
  Status attempt(const Arguments& arguments) {
    return status_of([&] {
      const auto prepared = prepare(arguments, purpose());
      plan_ = prepared.plan;
      if (purpose() == Purpose::kRun) {
        const Workspace memory = workspace(plan_.workspace_bytes);
        validate(memory, plan_.workspace_bytes);  // A custom allocator may misalign it.
        launch(arguments, prepared, memory, stream());
      }
    });
  }

  torch::stable::accelerator::DeviceGuard guard_;
  Plan plan_;
};

}  // namespace freenorm::detail
