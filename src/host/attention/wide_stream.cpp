// Runs attention on an fp32 stream as a plain GDPA between two passes, in each direction.
#include "host/attention/wide_stream.h"

#include "attention/wide_stream/passes.h"
#include "host/attention/head_temporaries.h"
#include "host/attention/launch.h"
#include "host/runtime/column_parts.h"
#include "host/runtime/cuda_check.h"

namespace freenorm::detail {
namespace {

constexpr const char* kReason = "the norms and the residuals of an fp32 stream are separate passes";

// What the two directions share. The passes' temporaries come first in the workspace, and GDPA's
// come last.
class WideCall {
 public:
  WideCall(const AttentionInputs& inputs, const AttentionNorms& norms, Path path, void* workspace,
           const Site& site)
      : site_(site),
        inputs_(inputs),
        parts_(inputs.q, workspace),
        params_{.q = as_matrix(inputs.q),
                .sequences = queries_of(inputs),
                .pre_norm = lower(norms.pre_norm.value_or(Norm{})),
                .post_norm = lower(norms.post_norm.value_or(Norm{})),
                .options = options_of(norms),
                .shared_bytes =
                    path == Path::kPortable ? kLeastSharedBytes : site.device().shared_bytes},
        shape_(StreamingGrid::of(params_.q.rows, params_.q.columns, Access::kChunks,
                                 site.device().sm_count)),
        queries_(temporary()) {
    if (shape_.segments > 1) {
      fail(StatusCode::kUnsupported, "a token has ", params_.q.columns,
           " values; the passes over an", " fp32 stream take at most ",
           kMaxThreadsPerRow * StreamingGrid::thread_columns(Access::kChunks));
    }
    inputs_.q = queries_;
    params_.queues = parts_.allocate_for(shape_.queues());
  }

 protected:
  // Allocates a tensor with the shape of q and the dtype of the keys.
  Heads temporary() { return parts_.allocate_heads(inputs_.k.dtype); }

  ColumnSums sums_of(const std::optional<Vector>& totals) {
    return column_sums(totals, parts_.allocate_for(totals, padded(shape_.parts_bytes())));
  }

  // The temporaries have no memory yet, so the GDPA's arguments are checked as those of a plan.
  template <class Arguments>
  [[nodiscard]] PreparedWideAttention prepared_around(const Arguments& gdpa) const {
    const AttentionConfig config = prepare(gdpa, Purpose::kPlan, site_);
    Plan plan = config.plan;
    plan.workspace_bytes += parts_.used();
    plan.reason = kReason;
    return {plan, config};
  }

  void run_pass(WidePass pass, const Heads& result, const ColumnSums& gain = {},
                const ColumnSums& bias = {}) {
    params_.result = as_matrix(result);
    params_.gain_sums = gain;
    params_.bias_sums = bias;
    check(launch_wide_pass(pass, params_, shape_, site_.device().shared_bytes, site_.stream),
          "launching a pass over the stream");
  }

  Site site_;
  AttentionInputs inputs_;  // The inputs of the plain GDPA.
  HeadTemporaries parts_;
  WidePassParams params_;
  StreamingGrid shape_;
  Heads queries_;
};

class Forward : WideCall {
 public:
  Forward(const FlashNormAttentionArguments& arguments, void* workspace, const Site& site)
      : WideCall(arguments.inputs, arguments.norms, arguments.request.path, workspace, site),
        output_(arguments.output),
        gdpa_{.inputs = inputs_,
              .norms = kNothingAround,
              .output = arguments.attended ? *arguments.attended : temporary(),
              .request = arguments.request,
              .log_sums = arguments.log_sums} {
    params_.attended = as_matrix(gdpa_.output);
  }

  [[nodiscard]] PreparedWideAttention prepared() const { return prepared_around(gdpa_); }

  void run(const AttentionConfig& config) {
    run_pass(WidePass::kQueries, queries_);
    launch(gdpa_, config, parts_.allocate_workspace(config.plan.workspace_bytes), site_);
    run_pass(WidePass::kOutput, output_);
  }

 private:
  Heads output_;
  FlashNormAttentionArguments gdpa_;
};

class Backward : WideCall {
 public:
  Backward(const FlashNormAttentionBackwardArguments& arguments, void* workspace, const Site& site)
      : WideCall(arguments.inputs, arguments.norms, arguments.request.path, workspace, site),
        grad_q_(arguments.gradients.q.value_or(Heads{})),
        grad_attended_(temporary()),
        pre_gain_(sums_of(arguments.grad_pre_norm_weight)),
        pre_bias_(sums_of(arguments.grad_pre_norm_bias)),
        post_gain_(sums_of(arguments.grad_post_norm_weight)),
        gdpa_{.inputs = inputs_,
              .norms = kNothingAround,
              .grad_output = grad_attended_,
              .gradients = {std::nullopt, arguments.gradients.k, arguments.gradients.v},
              .request = arguments.request,
              .attended = inputs_.softmax ? arguments.attended : std::nullopt,
              .log_sums = arguments.log_sums,
              .deterministic = arguments.deterministic} {
    require(arguments.attended.has_value(), "attended is absent; expected it, as q is fp32");
    params_.attended = as_matrix(arguments.attended.value_or(ConstHeads{}));
    params_.grad_output = as_matrix(arguments.grad_output);
    params_.queries = as_matrix(queries_);
    if (arguments.gradients.q || pre_gain_.wanted() || pre_bias_.wanted()) {
      params_.grad_queries = as_matrix(gdpa_.gradients.q.emplace(temporary()));
    }
  }

  [[nodiscard]] PreparedWideAttention prepared() const { return prepared_around(gdpa_); }

  void run(const AttentionConfig& config) {
    run_pass(WidePass::kGradAttended, grad_attended_, post_gain_);
    launch(gdpa_, config, parts_.allocate_workspace(config.plan.workspace_bytes), site_);
    if (gdpa_.gradients.q) {
      run_pass(WidePass::kGradQ, grad_q_, pre_gain_, pre_bias_);
    }
  }

 private:
  Heads grad_q_;
  Heads grad_attended_;
  ColumnSums pre_gain_;
  ColumnSums pre_bias_;
  ColumnSums post_gain_;
  FlashNormAttentionBackwardArguments gdpa_;
};

}  // namespace

PreparedWideAttention prepare(const WideAttentionArguments& arguments, Purpose /*purpose*/,
                              const Site& site) {
  return Forward(arguments, nullptr, site).prepared();
}

void launch(const WideAttentionArguments& arguments, const PreparedWideAttention& prepared,
            Workspace workspace, const Site& site) {
  Forward(arguments, workspace.data, site).run(prepared.gdpa);
}

PreparedWideAttention prepare(const WideAttentionBackwardArguments& arguments, Purpose /*purpose*/,
                              const Site& site) {
  return Backward(arguments, nullptr, site).prepared();
}

void launch(const WideAttentionBackwardArguments& arguments, const PreparedWideAttention& prepared,
            Workspace workspace, const Site& site) {
  Backward(arguments, workspace.data, site).run(prepared.gdpa);
}

}  // namespace freenorm::detail
