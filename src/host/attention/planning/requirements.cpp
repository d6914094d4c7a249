// Checks a call against what the attention kernels can take.
#include "host/attention/planning/requirements.h"

#include <algorithm>

#include "device/layout.h"
#include "host/attention/planning/planner.h"
#include "host/planner/planning.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {
namespace {

template <class... Parts>
void require_supported(bool condition, const Parts&... parts) {
  if (!condition) {
    fail(StatusCode::kUnsupported, parts...);
  }
}

template <class View>
void require_readable(const char* name, const std::optional<View>& view) {
  require_supported(!view || suits_tensor_map(*view), name,
                    " is misaligned or too spread out; the attention kernel needs an address and "
                    "strides that are multiples of 16 bytes, and strides below 2^40");
}

void require_inputs(const AttentionInputs& inputs, const DeviceFacts& device) {
  const ConstHeads& q = inputs.q;
  require_supported(device.is_built(q.dtype), kDTypeLeftOut);
  require_supported(
      0 < q.head_size && q.head_size <= kLargestHead && q.head_size % kHeadSizeMultiple == 0,
      "the head size is ", q.head_size, "; the attention kernel needs a multiple of 8, up to ",
      kLargestHead);
  require_supported(q.heads > 0, "there are 0 heads; the attention kernel needs at least 1");
  require_readable("q", std::optional(q));
  require_readable("k", std::optional(inputs.k));
  require_readable("v", std::optional(inputs.v));
}

void require_countable(const char* name, const ConstHeads& view, const Sequences& sequences) {
  require_supported(view.tokens <= kMaxLength, name, " has ", view.tokens,
                    " tokens in a row; the long-KV kernel takes at most ", kMaxLength);
  const std::int64_t tokens = std::max<std::int64_t>(view.batch * view.tokens, view.head_size);
  require_supported((tokens + sequences.count) * view.heads <= kMaxExtent, name,
                    " has too many tokens and sequences; counted once for each head, the long-KV "
                    "kernel takes at most ",
                    kMaxExtent);
}

}  // namespace

void require_kernel(const FlashNormAttentionArguments& arguments, const DeviceFacts& device) {
  require_inputs(arguments.inputs, device);
  require_readable("output", std::optional(arguments.output));
  require_readable("normalized", arguments.normalized);
  require_readable("attended", arguments.attended);
}

void require_kernel(const FlashNormAttentionBackwardArguments& arguments,
                    const DeviceFacts& device) {
  require_inputs(arguments.inputs, device);
  require_readable("grad_output", std::optional(arguments.grad_output));
  require_readable("normalized", arguments.normalized);
  require_readable("attended", arguments.attended);
  require_readable("gradients.q", arguments.gradients.q);
  require_readable("gradients.k", arguments.gradients.k);
  require_readable("gradients.v", arguments.gradients.v);
}

void require_countable(const AttentionInputs& inputs) {
  require_countable("q", inputs.q, queries_of(inputs));
  require_countable("k", inputs.k, keys_of(inputs));
}

void refuse(const AttentionInputs& inputs, const DeviceFacts& device) {
  fail(StatusCode::kUnsupported, "no attention kernel for ", inputs.q.heads, " heads on ",
       device.sm_count, " SMs matches the request");
}

bool leaves_the_path_open(const PlanRequest& request) {
  return request.path == Path::kFastest || request.path == Path::kFused;
}

bool needs_whole_rows(const FlashNormAttentionArguments& arguments) {
  const AttentionNorms& norms = arguments.norms;
  return norms.pre_norm || norms.post_norm || norms.inner_residual || norms.outer_residual ||
         arguments.attended;
}

}  // namespace freenorm::detail
