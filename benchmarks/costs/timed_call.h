// A call that collect.py has timed, and the planner's view of it.
#pragma once

#include <cstdint>
#include <variant>

#include "host/activation_backward/problem.h"
#include "host/linear_norm/problem.h"
#include "host/norm_linear/problem.h"

namespace freenorm::detail {

// calls.py has the same fields, and says what they mean.
struct TimedCall {
  enum class Kind : std::uint8_t {
    kNormLinear,
    kLinearActivationBackward,
    kLinearNorm,
    kLinearNormBackward
  };
  enum class Normalization : std::uint8_t { kNone, kRms, kLayer };

  Kind operation = Kind::kNormLinear;
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  int linears = 1;
  Normalization norm = Normalization::kNone;
  bool has_gain = false;
  bool has_shift = false;
  bool has_bias = false;
  Activation activation = Activation::kNone;
  bool is_gated = false;
  bool saves = false;
  int residual_bytes = 0;
  bool returns_sum = false;
  bool has_post_residual = false;
  bool is_transposed = false;

  // About a third of the calls are kept from the fit. The shape decides, so they are the same ones
  // in every file.
  [[nodiscard]] bool is_held_out() const { return (m + k + n) % 3 == 0; }

  bool operator==(const TimedCall&) const = default;
};

using AnyProblem = std::variant<NormLinearProblem, ActivationBackwardProblem, LinearNormProblem>;

AnyProblem problem_of(const TimedCall& call);

}  // namespace freenorm::detail
