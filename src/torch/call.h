// What every operator does between its tensors and the core.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "host/planner/operation.h"
#include "torch/operands.h"

namespace freenorm::detail {

// How many SMs PyTorch has been told to leave free of its GEMMs.
int sm_carveout();

// One call of an operator, on the device of its input.
class Call : public Operands {
 public:
  Call(const Tensor& input, Purpose purpose, const char* name)
      : Operands(input, purpose, name), guard_(device_index()) {}

  // Runs the operation that takes these arguments or, for Purpose::kPlan, only plans it.
  template <class Arguments>
  void submit(const Arguments& arguments) {
    raise_unless_ok(status_of([&] {
      const Site site{stream(), sm_carveout()};
      const auto prepared = prepare(arguments, purpose(), site);
      plan_ = prepared.plan;
      if (purpose() == Purpose::kRun) {
        const Workspace memory = workspace(plan_.workspace_bytes);
        validate(memory, plan_.workspace_bytes);  // A custom allocator may misalign it.
        launch(arguments, prepared, memory, site);
      }
    }));
  }

  [[nodiscard]] Stream stream() const;
  [[nodiscard]] const Plan& plan() const { return plan_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Plan plan_;
};

}  // namespace freenorm::detail
