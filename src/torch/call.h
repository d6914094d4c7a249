// What every operator does between its tensors and the core.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <string>
#include <utility>

#include "freenorm/freenorm.h"
#include "torch/operands.h"

namespace freenorm::detail {

// One of the core's operations, and the function that plans it.
template <class Arguments>
struct CoreOperation {
  Status (*plan)(const Arguments&, Plan&);
  Status (*launch)(const Arguments&, Workspace, Stream);
};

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
      : Operands(input, purpose, name), guard_(input.get_device_index()) {}

  // Runs the operation or, for Purpose::kPlan, only plans it.
  template <class Arguments>
  void submit(const CoreOperation<Arguments>& operation, Arguments arguments) {
    raise_unless_ok(operation.plan(arguments, plan_));
    if (purpose() == Purpose::kPlan) {
      return;
    }
    const auto launch = [&] {
      return operation.launch(arguments, workspace(plan_.workspace_bytes), stream());
    };
    Status status = launch();
    if (status.code == StatusCode::kLaunchRefused && avoid_whole_grid(arguments) &&
        operation.plan(arguments, plan_).ok()) {
      status = launch();
    }
    raise_unless_ok(status);
  }

  [[nodiscard]] Stream stream() const;
  [[nodiscard]] const Plan& plan() const { return plan_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Plan plan_;
};

}  // namespace freenorm::detail
