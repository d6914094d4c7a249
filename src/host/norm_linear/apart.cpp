// norm_linear's products in cuBLASLt, and the streaming passes that finish them.
#include <utility>

#include "device/layout.h"
#include "host/norm_linear/call.h"
#include "host/runtime/cublaslt.h"
#include "host/runtime/cuda_check.h"
#include "streaming/unfused_epilogue.h"

namespace freenorm::detail {
namespace {

ConstMatrix fp32_product(const NormLinearCall& call, const ConstMatrix& normalized,
                         const Linear& linear, const NormThenGemmWorkspace& parts) {
  const Matrix product =
      with_aligned_rows(parts.product, DType::kFloat32, linear.output.rows, linear.output.columns);
  multiply(normalized, linear.weight, {}, product, parts.scratch, call.site);
  return product;
}

void run_cublas(const NormLinearCall& call, const ConstMatrix& normalized, const Linear& linear,
                Activation activation, const std::optional<ConstMatrix>& residual,
                const NormThenGemmWorkspace& parts) {
  const Matrix& output = linear.output;
  const Matrix rounded = linear.preactivation.value_or(output);
  UnfusedEpilogueParams pass{.product = rounded, .activation = activation, .output = output};
  if (call.problem.second_pass == SecondPass::kFromFp32) {
    pass.product = fp32_product(call, normalized, linear, parts);
    pass.terms = call.terms_of(linear);
    pass.rest = parts.rest;
    pass.preactivation = linear.preactivation.value_or(Matrix{});
    pass.residual = residual.value_or(ConstMatrix{});
  } else {
    multiply(normalized, linear.weight, linear.bias, rounded, parts.scratch, call.site, residual);
  }
  if (call.problem.second_pass != SecondPass::kNone) {
    check(launch_unfused_epilogue(pass, call.site.stream), "launching the bias and the activation");
  }
}

// cuBLASLt cannot gate. So a gate becomes two plain linears, and then a pass over their products.
void run_linears_apart(const NormLinearCall& call, RowBatch batch, const ConstMatrix& normalized,
                       const NormThenGemmWorkspace& parts) {
  std::vector<Linear> linears = call.linears;
  for (Linear& linear : linears) {
    linear = row_batch_of(linear, batch);
  }
  const auto residual =
      call.arguments.residual ? std::optional(batch.of(call.arguments.residual)) : std::nullopt;
  const auto run_linears = [&](Activation activation) {
    for (const Linear& linear : linears) {
      run_cublas(call, normalized, linear, activation, residual, parts);
    }
  };
  if (!call.arguments.is_gated) {
    run_linears(call.arguments.activation);
    return;
  }
  Linear& gate = linears[0];
  Linear& up = linears[1];
  const Matrix output = gate.output;
  gate.output = std::exchange(gate.preactivation, {}).value_or(output);
  up.output = std::exchange(up.preactivation, {})
                  .value_or(with_aligned_rows(parts.factor, call.problem.dtype, batch.rows,
                                              output.columns));
  run_linears(Activation::kNone);
  const UnfusedEpilogueParams pass{.product = gate.output,
                                   .activation = call.arguments.activation,
                                   .output = output,
                                   .factor = up.output};
  check(launch_unfused_epilogue(pass, call.site.stream), "launching the gate");
}

void run_heads_apart(const NormLinearCall& call, const HeadProjection& heads, RowBatch batch,
                     const ConstMatrix& normalized, const NormThenGemmWorkspace& parts) {
  const bool is_fp32 = call.problem.has_fp32_product(true);
  for (std::size_t i = 0; i < call.linears.size(); ++i) {
    const Linear linear = row_batch_of(call.linears[i], batch);
    if (is_fp32 && heads.has_heads(i)) {
      heads.finish(i, fp32_product(call, normalized, linear, parts));
    } else {
      run_cublas(call, normalized, linear, Activation::kNone, {}, parts);
    }
  }
  if (!is_fp32) {
    heads.transform_outputs();
  }
}

}  // namespace

void run_apart(const NormLinearCall& call, RowBatch batch, const ConstMatrix& normalized,
               const NormThenGemmWorkspace& parts) {
  const auto heads = call.heads_of(batch);
  heads ? run_heads_apart(call, *heads, batch, normalized, parts)
        : run_linears_apart(call, batch, normalized, parts);
}

}  // namespace freenorm::detail
