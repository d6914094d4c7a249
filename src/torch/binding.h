// Registers a function of records as an operator's CUDA kernel. Only the stable ABI is used, so one
// binary serves PyTorch 2.10 and later under any Python.
#pragma once

#include <torch/csrc/stable/library.h>

#include <functional>
#include <string>

#include "host/runtime/errors.h"
#include "torch/call.h"

namespace freenorm::detail {

using Library = torch::stable::detail::StableLibrary;

// For each operator, a function that gives its name and signature.
std::vector<std::function<std::string()>>& signatures();

struct PlanResults {
  bool fused{};
  std::string kernel;
  std::string reason;
  double microseconds{};
  bool is_ours{};
  FREENORM_FIELDS(fused, kernel, reason, microseconds, is_ours)
};

// The function gets its arguments, whose first leaf is the call's input, and fills in its results.
template <auto kFunction>
class Binding;

template <class Arguments, class Results, void (*kFunction)(const Arguments&, Call&, Results&)>
class Binding<kFunction> {
 public:
  static void bind(Library& library, const std::string& name) {
    add<Purpose::kRun, Results>(library, "_" + name);
  }

  static void bind_with_planner(Library& library, const std::string& name) {
    bind(library, name);
    add<Purpose::kPlan, PlanResults>(library, "_plan_" + name);
  }

 private:
  template <Purpose kPurpose, class Returned>
  static void add(Library& library, const std::string& name) {
    library.impl(name.c_str(), &boxed<kPurpose>);
    signatures().emplace_back([name] {
      Arguments arguments;
      Returned returned;
      const std::string results = declarations(returned);
      return name + "(" + declarations(arguments) + ") -> " +
             (Record<Returned> ? "(" + results + ")" : results);
    });
  }

  template <Purpose kPurpose>
  static void boxed(StableIValue* stack, std::uint64_t count, std::uint64_t /*result_count*/) {
    Arguments arguments;
    const Tensor* input = nullptr;
    std::uint64_t index = 0;
    for_each_leaf(arguments, [&](auto& /*leaf*/) { ++index; });
    require(std::exchange(index, 0) == count, "freenorm's library is stale; expected a new build");
    for_each_leaf(arguments, [&]<class T>(T& leaf) {
      leaf = torch::stable::detail::to<T>(stack[index++]);
      if constexpr (std::is_same_v<T, Tensor>) {
        input = input == nullptr ? &leaf : input;
      }
    });

    static const std::string input_name = [] {
      std::string_view names = Arguments::kFieldNames;
      return take_name(names);
    }();
    Call call(*input, kPurpose, input_name.c_str());
    Results results;
    kFunction(arguments, call, results);

    const auto give = [&](auto& leaf) { *stack++ = torch::stable::detail::from(leaf); };
    if constexpr (kPurpose == Purpose::kRun) {
      for_each_leaf(results, give);
    } else {
      const Plan& plan = call.plan();
      PlanResults described{plan.fused(), plan.kernel(), plan.reason, plan.microseconds,
                            plan.ctas > 0};
      for_each_leaf(described, give);
    }
  }
};

}  // namespace freenorm::detail
