// The CUDA kernels of the attention operators. See operators.cpp.
#include <torch/csrc/stable/library.h>

#include "host/attention/wide_stream.h"
#include "torch/call.h"

namespace freenorm::detail {
namespace {

constexpr CoreOperation<FlashNormAttentionArguments> kAttention{plan_flash_norm_attention,
                                                                flash_norm_attention};
constexpr CoreOperation<FlashNormAttentionBackwardArguments> kAttentionBackward{
    plan_flash_norm_attention_backward, flash_norm_attention_backward};
constexpr CoreOperation<FlashNormAttentionArguments> kWideAttention{plan_wide_attention,
                                                                    wide_attention};
constexpr CoreOperation<FlashNormAttentionBackwardArguments> kWideAttentionBackward{
    plan_wide_attention_backward, wide_attention_backward};

// The arguments with which both operators begin.
struct Call {
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const OptionalTensor& offsets;
  const OptionalTensor& key_offsets;
  const OptionalTensor& pre_norm_weight;
  const OptionalTensor& pre_norm_bias;
  const OptionalTensor& post_norm_weight;
  std::int64_t activation;
  bool is_softmax;
  double scale;
  Window window;
  double eps;
  bool has_pre_norm;
  bool subtracts_mean;
  bool has_post_norm;
  bool inner_residual;
  bool outer_residual;

  [[nodiscard]] bool is_wide() const { return q.scalar_type() == ScalarType::Float; }

  AttentionInputs inputs(Operands& operands) const {
    return {operands.heads(q, is_wide()),
            operands.heads(k),
            operands.heads(v),
            operands.offsets(offsets),
            static_cast<Activation>(activation),
            static_cast<float>(scale),
            operands.offsets(key_offsets),
            window,
            is_softmax};
  }

  AttentionNorms norms(Operands& operands) const {
    AttentionNorms norms{std::nullopt, std::nullopt, inner_residual, outer_residual};
    if (has_pre_norm) {
      norms.pre_norm =
          norm_of(operands, pre_norm_weight, pre_norm_bias, subtracts_mean, eps, false);
    }
    if (has_post_norm) {
      norms.post_norm = norm_of(operands, post_norm_weight, {}, false, eps, false);
    }
    return norms;
  }
};

template <Purpose kPurpose>
auto attention(const Call& call, const Integers& request, bool keeps) {
  const DeviceGuard guard(call.q.get_device_index());
  Operands operands(call.q, kPurpose, "q");
  const AttentionInputs inputs = call.inputs(operands);
  const auto statistic = [&](bool is_kept, std::int64_t per_token = 1) {
    return operands.vector_result(inputs.q.batch * inputs.q.tokens * per_token,
                                  is_kept ? OptionalType(ScalarType::Float) : std::nullopt);
  };
  const auto& operation = call.is_wide() ? kWideAttention : kAttention;
  const bool keeps_norms = keeps && !call.is_wide();
  const Tensor& like_output = call.inner_residual || call.outer_residual ? call.q : call.k;
  const FlashNormAttentionArguments arguments{
      .inputs = inputs,
      .norms = call.norms(operands),
      .output = operands.heads_result(call.q, like_output.scalar_type()),
      .normalized =
          operands.heads_result(call.q, dtype_if(keeps_norms && call.has_post_norm, call.k)),
      .pre_mean = statistic(keeps_norms && call.has_pre_norm && call.subtracts_mean),
      .pre_rstd = statistic(keeps_norms && call.has_pre_norm),
      .post_rstd = statistic(keeps_norms && call.has_post_norm),
      .request = request_of(request),
      .attended = operands.heads_result(
          call.q, dtype_if(keeps && (call.is_softmax || call.is_wide()), call.k)),
      .log_sums = statistic(keeps && call.is_softmax, inputs.q.heads)};
  if constexpr (kPurpose == Purpose::kRun) {
    operation.run(arguments, operands, current_stream(call.q));
    return operands.results<7>();
  } else {
    return operation.describe(arguments);
  }
}

// Each bit of `wanted` asks for one result.
auto attention_backward(const Call& call, const Integers& request, const Tensor& grad,
                        const OptionalTensor& normalized, const OptionalTensor& pre_mean,
                        const OptionalTensor& pre_rstd, const OptionalTensor& post_rstd,
                        const OptionalTensor& attended, const OptionalTensor& log_sums,
                        std::int64_t wanted, bool deterministic) {
  const DeviceGuard guard(call.q.get_device_index());
  Operands operands(call.q, Purpose::kRun, "q");
  const auto wants = [&](int result) { return (wanted >> result & 1) != 0; };
  const auto of_parameter = [&](int result, const OptionalTensor& parameter) {
    return parameter && wants(result)
               ? operands.vector_result(parameter->numel(), parameter->scalar_type())
               : operands.vector_result(0, std::nullopt);
  };
  const auto of_input = [&](int result, const Tensor& input) {
    return operands.heads_result(input, dtype_if(wants(result), input));
  };
  const auto& operation = call.is_wide() ? kWideAttentionBackward : kAttentionBackward;
  operation.run({.inputs = call.inputs(operands),
                 .norms = call.norms(operands),
                 .grad_output = operands.heads(grad, call.is_wide()),
                 .normalized = operands.heads(normalized),
                 .pre_mean = operands.vector(pre_mean),
                 .pre_rstd = operands.vector(pre_rstd),
                 .post_rstd = operands.vector(post_rstd),
                 .gradients = {of_input(0, call.q), of_input(1, call.k), of_input(2, call.v)},
                 .grad_pre_norm_weight = of_parameter(3, call.pre_norm_weight),
                 .grad_pre_norm_bias = of_parameter(4, call.pre_norm_bias),
                 .grad_post_norm_weight = of_parameter(5, call.post_norm_weight),
                 .request = request_of(request),
                 .attended = operands.heads(attended, call.is_wide()),
                 .log_sums = operands.vector(log_sums),
                 .deterministic = deterministic},
                operands, current_stream(call.q));
  return operands.optional_results<6>();
}

// Gives a function that takes a Call the flat signature of its operator.
template <auto kFunction>
struct Flat;

template <class Result, class... Rest, Result (*kFunction)(const Call&, Rest...)>
struct Flat<kFunction> {
  static Result run(const Tensor& q, const Tensor& k, const Tensor& v,
                    const OptionalTensor& offsets, const OptionalTensor& key_offsets,
                    const OptionalTensor& pre_norm_weight, const OptionalTensor& pre_norm_bias,
                    const OptionalTensor& post_norm_weight, std::int64_t activation,
                    bool is_softmax, double scale, std::int64_t left, std::int64_t right,
                    std::int64_t /*max_keys*/, double eps, bool has_pre_norm, bool subtracts_mean,
                    bool has_post_norm, bool inner_residual, bool outer_residual, Rest... rest) {
    return kFunction({q,
                      k,
                      v,
                      offsets,
                      key_offsets,
                      pre_norm_weight,
                      pre_norm_bias,
                      post_norm_weight,
                      activation,
                      is_softmax,
                      scale,
                      {left, right},
                      eps,
                      has_pre_norm,
                      subtracts_mean,
                      has_post_norm,
                      inner_residual,
                      outer_residual},
                     rest...);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  library.impl("_attention", TORCH_BOX(&Flat<&attention<Purpose::kRun>>::run));
  library.impl("_plan_attention", TORCH_BOX(&Flat<&attention<Purpose::kPlan>>::run));
  library.impl("_attention_backward", TORCH_BOX(&Flat<&attention_backward>::run));
}

}  // namespace freenorm::detail
