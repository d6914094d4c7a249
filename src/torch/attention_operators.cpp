// The CUDA kernels of the operators that python/freenorm/_attention declares.
#include "host/attention/wide_stream.h"
#include "torch/binding.h"
#include "torch/stages.h"

namespace freenorm::detail {
namespace {

// Under autocast, q may be an fp32 stream.
bool is_wide(const Tensor& q) { return q.scalar_type() == ScalarType::Float; }

MaskShape shape_of(const Tensor& mask) {
  require(mask.scalar_type() == ScalarType::Bool && mask.dim() == 4,
          "a mask is not a bool tensor of four dimensions");
  const auto sizes = mask.sizes();
  return {sizes[0], sizes[1], sizes[2], sizes[3]};
}

struct MaskBlocks {
  Tensor mask;
  FREENORM_FIELDS(mask)
};

void mask_blocks_operator(const MaskBlocks& in, Call& call, Tensor& blocks) {
  const MaskShape shape = shape_of(in.mask);
  const auto strides = in.mask.strides();
  const AttentionMask mask{.data = static_cast<const bool*>(in.mask.const_data_ptr()),
                           .shape = shape,
                           .key_stride = strides[3],
                           .query_stride = strides[2],
                           .head_stride = strides[1],
                           .batch_stride = strides[0]};
  raise_unless_ok(
      reduce_mask(mask, call.words_result(blocks, reduced_mask_bytes(shape)), call.stream()));
}

struct AttentionStage {
  Tensor k;
  Tensor v;
  OptionalTensor offsets;
  OptionalTensor key_offsets;
  OptionalTensor mask;
  OptionalTensor mask_blocks;
  DropoutStage dropout;
  std::int64_t activation{};
  bool is_softmax{};
  double scale{};
  std::int64_t left{};
  std::int64_t right{};
  std::int64_t max_keys{};  // Only PyTorch's operators use it.
  bool saves_output{};
  FREENORM_FIELDS(k, v, offsets, key_offsets, mask, mask_blocks, dropout, activation, is_softmax,
                  scale, left, right, max_keys, saves_output)

  std::optional<ReducedMask> reduced_mask(Operands& operands) const {
    if (!mask) {
      return std::nullopt;
    }
    const MaskShape shape = shape_of(*mask);
    return ReducedMask{operands.mask_blocks(mask_blocks, reduced_mask_bytes(shape)), shape};
  }

  AttentionInputs lowered(Operands& operands, const Tensor& q) const {
    return {.q = operands.heads(q, is_wide(q)),
            .k = operands.heads(k),
            .v = operands.heads(v),
            .q_offsets = operands.offsets(offsets),
            .activation = activation_of(activation),
            .scale = static_cast<float>(scale),
            .k_offsets = operands.offsets(key_offsets),
            .window = {left, right},
            .softmax = is_softmax,
            .mask = reduced_mask(operands),
            .dropout = dropout.lowered(operands)};
  }
};

struct NormAttentionLink {
  AttentionStage attention;
  NormStage pre_norm;
  NormStage post_norm;
  bool inner_residual{};
  bool outer_residual{};
  FREENORM_FIELDS(attention, pre_norm, post_norm, inner_residual, outer_residual)

  AttentionNorms norms(Operands& operands) const {
    const auto if_present = [&](const NormStage& norm) {
      return norm.is_present ? std::optional(norm.lowered(operands)) : std::nullopt;
    };
    return {.pre_norm = if_present(pre_norm),
            .post_norm = if_present(post_norm),
            .inner_residual = inner_residual,
            .outer_residual = outer_residual};
  }
};

struct AttentionResults {
  OptionalTensor output, normalized, pre_mean, pre_rstd, post_rstd, attended, lse;
  FREENORM_FIELDS(output, normalized, pre_mean, pre_rstd, post_rstd, attended, lse)
};

struct AttentionForward {
  Tensor q;
  NormAttentionLink link;
  Integers request;
  bool saves{};
  FREENORM_FIELDS(q, link, request, saves)
};

void attention_operator(const AttentionForward& in, Call& call, AttentionResults& results) {
  const NormAttentionLink& link = in.link;
  const AttentionInputs inputs = link.attention.lowered(call, in.q);
  const std::int64_t tokens = inputs.q.batch * inputs.q.tokens;
  const ScalarType dtype = link.attention.k.scalar_type();
  const auto statistic = [&](OptionalTensor& result, bool is_saved, std::int64_t size) {
    return call.vector_result(result, size, dtype_if(is_saved, ScalarType::Float));
  };
  const auto heads = [&](OptionalTensor& result, bool is_saved) {
    return call.heads_result(result, in.q, dtype_if(is_saved, dtype));
  };
  const bool has_residual = link.inner_residual || link.outer_residual;
  const bool saves_pre = in.saves && link.pre_norm.is_present && !is_wide(in.q);
  const bool saves_post = in.saves && link.post_norm.is_present && !is_wide(in.q);
  const bool saves_softmax = in.saves && link.attention.is_softmax;
  const FlashNormAttentionArguments arguments{
      .inputs = inputs,
      .norms = link.norms(call),
      .output = call.heads_result(results.output.emplace(), in.q,
                                  has_residual ? in.q.scalar_type() : dtype),
      .normalized = heads(results.normalized, saves_post),
      .pre_mean = statistic(results.pre_mean, saves_pre && link.pre_norm.subtracts_mean, tokens),
      .pre_rstd = statistic(results.pre_rstd, saves_pre, tokens),
      .post_rstd = statistic(results.post_rstd, saves_post, tokens),
      .request = request_of(in.request),
      .attended = heads(results.attended, (saves_softmax && !link.attention.saves_output) ||
                                              (in.saves && is_wide(in.q))),
      .log_sums = statistic(results.lse, saves_softmax, tokens * inputs.q.heads)};
  is_wide(in.q) ? call.submit(WideAttentionArguments{arguments}) : call.submit(arguments);
}

// With OptionalType these ask for the gradients, and with OptionalTensor they are the gradients.
template <class T>
struct AttentionGrads {
  T q, k, v, pre_gain, pre_shift, post_gain;
  FREENORM_FIELDS(q, k, v, pre_gain, pre_shift, post_gain)
};

struct AttentionBackward {
  Tensor q;
  NormAttentionLink link;
  AttentionGrads<OptionalType> dtypes;
  Tensor grad;
  AttentionResults saved;
  Integers request;
  bool deterministic{};
  FREENORM_FIELDS(q, link, dtypes, grad, saved, request, deterministic)
};

void attention_backward_operator(const AttentionBackward& in, Call& call,
                                 AttentionGrads<OptionalTensor>& grads) {
  const AttentionStage& attention = in.link.attention;
  const AttentionInputs inputs = attention.lowered(call, in.q);
  const std::int64_t width = inputs.q.heads * inputs.q.head_size;
  const FlashNormAttentionBackwardArguments arguments{
      .inputs = inputs,
      .norms = in.link.norms(call),
      .grad_output = call.heads(in.grad, is_wide(in.q)),
      .normalized = call.heads(in.saved.normalized),
      .pre_mean = call.vector(in.saved.pre_mean),
      .pre_rstd = call.vector(in.saved.pre_rstd),
      .post_rstd = call.vector(in.saved.post_rstd),
      .gradients = {call.heads_result(grads.q, in.q, in.dtypes.q),
                    call.heads_result(grads.k, attention.k, in.dtypes.k),
                    call.heads_result(grads.v, attention.v, in.dtypes.v)},
      .grad_pre_norm_weight = call.vector_result(grads.pre_gain, width, in.dtypes.pre_gain),
      .grad_pre_norm_bias = call.vector_result(grads.pre_shift, width, in.dtypes.pre_shift),
      .grad_post_norm_weight = call.vector_result(grads.post_gain, width, in.dtypes.post_gain),
      .request = request_of(in.request),
      .attended = call.heads(in.saved.attended, is_wide(in.q)),
      .log_sums = call.vector(in.saved.lse),
      .deterministic = in.deterministic};
  is_wide(in.q) ? call.submit(WideAttentionBackwardArguments{arguments}) : call.submit(arguments);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  Binding<&mask_blocks_operator>::bind(library, "mask_blocks");
  Binding<&attention_operator>::bind_with_planner(library, "attention");
  Binding<&attention_backward_operator>::bind(library, "attention_backward");
}

}  // namespace freenorm::detail
