// Chooses how to run norm_linear. The planner is pure: the same inputs give the same choice, with
// no GPU involved.
#pragma once

#include <variant>
#include <vector>

#include "decode/decode_shape.h"
#include "host/gemm/problem.h"
#include "host/planner/planning.h"

namespace freenorm::detail {

// The unfused path: the streaming norm and then a GEMM, a row batch at a time. The workspace holds
// the normalized batch; then any SplitNorm::rest, fp32 product and gate's factor; and then
// cuBLASLt's scratch.
struct NormThenGemmConfig {
  std::int64_t row_batch_size = 0;
  std::optional<GemmConfig> gemm = {};  // Absent if cuBLASLt runs the GEMM.
  std::size_t normalized_bytes = 0;
  std::size_t rest_bytes = 0;
  std::size_t product_bytes = 0;
  std::size_t factor_bytes = 0;
  std::size_t scratch_bytes = 0;

  [[nodiscard]] std::size_t workspace_bytes() const {
    return normalized_bytes + rest_bytes + product_bytes + factor_bytes + scratch_bytes;
  }
};

struct NormLinearChoice {
  Plan plan;
  std::variant<NormThenGemmConfig, GemmConfig, DecodeShape> config;
};

// The workspace for `rows` of a gate's second product, where the gate is a pass of its own. It is
// zero if the caller saves that product.
std::size_t factor_bytes(const NormLinearProblem& problem, std::int64_t rows);

// The workspace of a fold holds, for each linear in turn, its folded weight and its terms.
std::size_t folded_weight_bytes(std::int64_t n, std::int64_t k);
std::size_t folded_terms_bytes(std::int64_t n);

// Every way to run each kernel that fits the device.
std::vector<GemmConfig> lazy_candidates(std::int64_t m, const NormLinearProblem& problem,
                                        const DeviceFacts& device);
std::vector<DecodeShape> decode_candidates(const NormLinearProblem& problem,
                                           const DeviceFacts& device);

// Throws if nothing satisfies the request.
NormLinearChoice choose(const NormLinearProblem& problem, const DeviceFacts& device,
                        const PlanRequest& request);

}  // namespace freenorm::detail
