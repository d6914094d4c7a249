// Lists the passes and their temporaries, and launches them.
#include "host/attention/norms_apart.h"

#include "attention/head_passes.h"
#include "host/attention/head_temporaries.h"
#include "host/attention/launch.h"
#include "host/runtime/cuda_check.h"
#include "streaming/streaming_norm.h"

namespace freenorm::detail {
namespace {

// Sums of heads, and then a norm.
struct Passes {
  std::vector<HeadSum> sums;
  std::optional<StreamingNormParams> norm;

  void launch(const Sequences& queries, Stream stream) const {
    for (const HeadSum& each : sums) {
      check(launch_add_heads(each.sum, each.a, each.b, queries, stream),
            "launching a sum of heads");
    }
    if (norm) {
      check(launch_streaming_norm(*norm, stream), "launching the streaming norm");
    }
  }
};

struct NormsApart {
  HeadTemporaries temporaries;
  Passes before;
  FlashNormAttentionArguments gdpa;
  Passes after;
  Passes last;  // Writes the results that may have any strides, and zeroes their padding.

  NormsApart(const FlashNormAttentionArguments& call, void* memory)
      : temporaries(call.inputs.q, memory),
        gdpa{.inputs = call.inputs,
             .norms = kNothingAround,
             .output =
                 call.attended ? *call.attended : temporaries.allocate_heads(call.inputs.q.dtype),
             .log_sums = call.log_sums} {
    const AttentionNorms& norms = call.norms;
    const DType dtype = call.inputs.q.dtype;
    ConstHeads& n = gdpa.inputs.q;
    if (norms.pre_norm) {
      const Heads normalized = temporaries.allocate_heads(dtype);
      before.norm = {.x = temporaries.matrix_of(n, before.sums),
                     .norm = lower(*norms.pre_norm),
                     .output = as_matrix(normalized),
                     .mean = floats_of(call.pre_mean),
                     .rstd = floats_of(call.pre_rstd)};
      n = normalized;
    }
    ConstHeads attended = gdpa.output;
    const Heads branch = temporaries.allocate_heads(dtype);
    if (norms.post_norm) {
      after.norm = {
          .x = temporaries.matrix_of(attended, after.sums),
          .residual = norms.inner_residual ? temporaries.matrix_of(n, before.sums) : ConstMatrix{},
          .norm = lower(*norms.post_norm),
          .output = as_matrix(branch),
          .normalized = call.normalized ? writable(*call.normalized) : Matrix{},
          .rstd = floats_of(call.post_rstd)};
    } else {
      after.sums.push_back({branch, attended, norms.inner_residual ? n : ConstHeads{}});
    }
    last.sums.push_back({call.output, branch, norms.outer_residual ? call.inputs.q : ConstHeads{}});
  }

  Matrix writable(const Heads& result) {
    if (is_matrix(result)) {
      return as_matrix(result);
    }
    const Heads written = temporaries.allocate_heads(result.dtype);
    last.sums.push_back({result, written});
    return as_matrix(written);
  }
};

}  // namespace

std::size_t norms_apart_bytes(const FlashNormAttentionArguments& arguments) {
  return NormsApart(arguments, nullptr).temporaries.used();
}

void launch_norms_apart(
    const FlashNormAttentionArguments& arguments, void* temporaries, Stream stream,
    const std::function<void(const FlashNormAttentionArguments&)>& launch_gdpa) {
  const NormsApart plan(arguments, temporaries);
  const Sequences queries = queries_of(arguments.inputs);
  plan.before.launch(queries, stream);
  launch_gdpa(plan.gdpa);
  plan.after.launch(queries, stream);
  plan.last.launch(queries, stream);
}

}  // namespace freenorm::detail
