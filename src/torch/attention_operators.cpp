// The CUDA kernels of the attention operators. See operators.cpp.
#include <torch/csrc/stable/library.h>

#include "torch/call.h"

namespace freenorm::detail {
namespace {

constexpr CoreOperation<FlashNormAttentionArguments> kAttention{plan_flash_norm_attention,
                                                                flash_norm_attention};

template <Purpose kPurpose>
auto attention_operator(const Tensor& q, const Tensor& k, const Tensor& v,
                        const OptionalTensor& offsets, const OptionalTensor& pre_norm_weight,
                        const OptionalTensor& pre_norm_bias, const OptionalTensor& post_norm_weight,
                        std::int64_t activation, double scale, double eps, bool has_pre_norm,
                        bool subtracts_mean, bool has_post_norm, bool inner_residual,
                        bool outer_residual, const Integers& request) {
  const DeviceGuard guard(q.get_device_index());
  Operands operands(q, kPurpose);
  FlashNormAttentionArguments arguments{
      .inputs = {.q = operands.heads(q),
                 .k = operands.heads(k),
                 .v = operands.heads(v),
                 .q_offsets = operands.offsets(offsets),
                 .activation = static_cast<Activation>(activation),
                 .scale = static_cast<float>(scale)},
      .norms = {std::nullopt, std::nullopt, inner_residual, outer_residual},
      .output = operands.heads_result(q),
      .request = request_of(request)};
  if (has_pre_norm) {
    arguments.norms.pre_norm =
        norm_of(operands, pre_norm_weight, pre_norm_bias, subtracts_mean, eps, false);
  }
  if (has_post_norm) {
    arguments.norms.post_norm = norm_of(operands, post_norm_weight, {}, false, eps, false);
  }
  if constexpr (kPurpose == Purpose::kRun) {
    kAttention.run(arguments, operands, current_stream(q));
    return operands.present_results().front();
  } else {
    return kAttention.describe(arguments);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  library.impl("_attention", TORCH_BOX(&attention_operator<Purpose::kRun>));
  library.impl("_plan_attention", TORCH_BOX(&attention_operator<Purpose::kPlan>));
}

}  // namespace freenorm::detail
