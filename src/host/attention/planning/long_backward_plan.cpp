// Decides which launches a call needs, and divides the workspace among them.
#include "host/attention/planning/long_backward_plan.h"

#include "device/layout.h"
#include "host/attention/planning/planner.h"
#include "host/runtime/workspace.h"

namespace freenorm::detail {
namespace {

class LongBackwardPlanner {
 public:
  LongBackwardPlanner(const FlashNormAttentionBackwardArguments& arguments, GradN grad_n,
                      const DeviceFacts& device, void* workspace, int splits)
      : call_(arguments),
        is_summed_(grad_n == GradN::kSummed),
        splits_(splits),
        device_(device),
        workspace_(arguments.inputs.q, workspace),
        q_(arguments.inputs.q),
        grad_output_(arguments.grad_output) {}

  LongBackwardPlan plan() && {
    const AttentionNorms& norms = call_.norms;
    const auto& [grad_q, grad_k, grad_v] = call_.gradients;
    const bool needs_grad_n = grad_q || call_.grad_pre_norm_weight || call_.grad_pre_norm_bias;
    if (needs_grad_n || grad_k || grad_v) {
      plan_attention(needs_grad_n);
    }
    if (norms.post_norm && (plan_.attention || call_.grad_post_norm_weight)) {
      plan_post_norm(*norms.post_norm);
    } else if (grad_n_ && starts_sums()) {
      plan_.copies.push_back({*grad_n_, grad_output_});
    }
    if (grad_n_ && norms.pre_norm) {
      plan_pre_norm(*norms.pre_norm, *grad_n_);
    } else if (grad_n_ && grad_q && !writes_grad_q()) {
      plan_.to_grad_q = {*grad_q, *grad_n_, norms.outer_residual ? grad_output_ : ConstHeads{}};
    }
    if (plan_.attention && grad_q && !plan_.to_grad_q) {
      plan_.attention->padded_grad_q = *grad_q;
    }
    plan_.workspace_bytes = workspace_.used();
    return std::move(plan_);
  }

 private:
  // Whether the sums start as grad_z.
  [[nodiscard]] bool starts_sums() const { return is_summed_ && call_.norms.inner_residual; }

  // Whether the attention's own result is grad_q.
  [[nodiscard]] bool writes_grad_q() const {
    return !is_summed_ && !call_.norms.pre_norm && !call_.norms.outer_residual;
  }

  ConstMatrix matrix_of(ConstHeads& view) { return workspace_.matrix_of(view, plan_.copies); }

  NormBackwardLaunch norm_backward_launch(const NormalizeBackwardArguments& arguments) {
    const StreamingConfig config = streaming_config(arguments, device_);
    const std::size_t bytes = config.plan.workspace_bytes;
    return {arguments, config, {workspace_.allocate(bytes), bytes}};
  }

  void plan_sums(LongBackwardPlan::Attention& attention) {
    plan_.zeroed.data = workspace_.allocate(0);
    if (call_.deterministic) {
      attention.progress =
          workspace_.allocate<int>(padded(backward_work_tiles(call_.inputs).capacity() * splits_ *
                                          kLongWarpGroups * std::int64_t{sizeof(int)}));
    }
    plan_.zeroed.bytes = workspace_.used();
    const std::int64_t columns = q_.heads * q_.head_size;
    attention.grad_n = {workspace_.allocate(kSpareRows * columns * sizeof(float)), DType::kFloat32,
                        kSpareRows + q_.batch * q_.tokens, columns};
    grad_n_ = workspace_.allocate_heads(DType::kFloat32);  // Lies right after the spare rows.
    plan_.zeroed.bytes = starts_sums() ? plan_.zeroed.bytes : workspace_.used();
  }

  void plan_attention(bool needs_grad_n) {
    LongBackwardPlan::Attention attention{q_, grad_output_};
    if (needs_grad_n && is_summed_) {
      plan_sums(attention);
    }
    if (call_.inputs.softmax && (needs_grad_n || call_.gradients.k)) {
      plan_.dots = workspace_.allocate<float>(
          padded(q_.batch * q_.tokens * q_.heads * std::int64_t{sizeof(float)}));
    }
    std::optional<Heads> n;
    if (call_.norms.pre_norm) {
      attention.n = n.emplace(workspace_.allocate_heads(q_.dtype));
      plan_.pre_norm = {.x = matrix_of(q_), .norm = *call_.norms.pre_norm, .output = as_matrix(*n)};
    }
    if (needs_grad_n &&
        !is_summed_) {  // Only its owner reads a row of n, so grad_n may replace it.
      grad_n_ = attention.whole_grad_n = writes_grad_q() ? call_.gradients.q
                                         : n             ? n
                                                         : workspace_.allocate_heads(q_.dtype);
    }
    plan_.attention = attention;
  }

  void plan_post_norm(const Norm& norm) {
    ConstHeads normalized = call_.normalized.value_or(ConstHeads{});
    NormalizeBackwardArguments arguments{.grad_output = matrix_of(grad_output_),
                                         .x = matrix_of(normalized),
                                         .is_normalized = true,
                                         .rstd = call_.post_rstd.value_or(ConstVector{}),
                                         .norm = norm,
                                         .grad_norm_weight = call_.grad_post_norm_weight};
    if (plan_.attention) {
      const Heads grad_z = workspace_.allocate_heads(q_.dtype);
      arguments.grad_input = as_matrix(grad_z);
      plan_.attention->grad_z = grad_z;
    }
    if (grad_n_ && starts_sums()) {
      arguments.grad_input_copy = as_matrix(*grad_n_);
    }
    plan_.post_norm_backward = norm_backward_launch(arguments);
  }

  void plan_pre_norm(const Norm& norm, const Heads& grad_n) {
    NormalizeBackwardArguments arguments{
        .grad_output = as_matrix(grad_n),
        .x = matrix_of(q_),
        .mean = norm.kind == NormKind::kLayer ? call_.pre_mean : std::nullopt,
        .rstd = call_.pre_rstd.value_or(ConstVector{}),
        .norm = norm,
        .grad_norm_weight = call_.grad_pre_norm_weight,
        .grad_norm_bias = call_.grad_pre_norm_bias};
    if (const std::optional<Heads>& grad_q = call_.gradients.q) {
      const Heads written = is_matrix(*grad_q) ? *grad_q : workspace_.allocate_heads(q_.dtype);
      arguments.grad_input = as_matrix(written);
      if (!is_matrix(*grad_q)) {
        plan_.to_grad_q = {*grad_q, written};
      }
      if (call_.norms.outer_residual) {
        arguments.grad_sum = matrix_of(grad_output_);
      }
    }
    plan_.pre_norm_backward = norm_backward_launch(arguments);
  }

  const FlashNormAttentionBackwardArguments& call_;
  bool is_summed_;
  int splits_;
  const DeviceFacts& device_;
  HeadTemporaries workspace_;
  // q_ and grad_output_ may be replaced by copies.
  ConstHeads q_;
  ConstHeads grad_output_;
  std::optional<Heads> grad_n_;
  LongBackwardPlan plan_;
};

}  // namespace

LongBackwardPlan long_backward_plan(const FlashNormAttentionBackwardArguments& arguments,
                                    GradN grad_n, const DeviceFacts& device, void* workspace,
                                    int splits) {
  return LongBackwardPlanner(arguments, grad_n, device, workspace, splits).plan();
}

}  // namespace freenorm::detail
