// Turns a call into the parameters of each pass.
#include "host/attention/portable.h"

#include "attention/portable/params.h"
#include "device/layout.h"
#include "host/attention/launch.h"
#include "host/attention/split_results.h"
#include "host/runtime/cuda_check.h"

namespace freenorm::detail {
namespace {

// A single token may have any stride, but the copies that zero the rows before it need aligned
// addresses.
ConstHeads as_read(ConstHeads view, const Sequences& sequences) {
  view.token_stride = view.tokens > 1 ? view.token_stride : 0;
  return by_sequence(view, sequences);
}

// One launch of one pass.
class PortableLaunch {
 public:
  PortableLaunch(const AttentionInputs& inputs, const ConstHeads& grad_z, const PortableGrid& grid,
                 void* parts, Stream stream)
      : splits(grid.splits, grid.work_tiles.sequences, parts), grid_(grid), stream_(stream) {
    const auto side = [](const ConstHeads& first, const ConstHeads& second, Sequences sequences) {
      return PortableSide{as_read(first, sequences), as_read(second, sequences), sequences};
    };
    const PortableSide queries = side(inputs.q, grad_z, queries_of(inputs));
    const PortableSide keys = side(inputs.k, inputs.v, keys_of(inputs));
    const bool owns_keys = grid.shape.pass == PortablePass::kKeyGradients;
    params = PortableParams{
        .own = owns_keys ? keys : queries,
        .other = owns_keys ? queries : keys,
        .work_tiles = grid.work_tiles,
        .window = owns_keys ? window_of(inputs).transposed() : window_of(inputs),
        .mask = mask_of(inputs),
        .dropout = lower(inputs.dropout),
        .heads_per_cta = grid.heads_per_cta,
        .q_heads_per_kv_head = Divisor(static_cast<int>(inputs.q.heads / inputs.k.heads)),
        .tokens = static_cast<int>(inputs.q.batch * inputs.q.tokens),
        .scale = scale_of(inputs),
        .activation = inputs.activation,
        .softmax = inputs.softmax,
        .is_on_hopper = grid.is_on_hopper};
  }

  // Asks for one of the pass's results.
  void want(int index, const Heads& result, const SplitParts& parts) {
    params.results[index] = {by_sequence(result, params.own.sequences), parts};
    params.padded[index] = result;
  }

  void want_gradient(int index, const Heads& result) { want(index, result, splits.summed(result)); }

  template <class... More>
  void run(cudaError_t (*launch)(const PortableParams&, dim3, cudaStream_t, const More&...),
           const More&... more) const {
    check(launch(params, dim3(grid_.ctas(), grid_.splits), stream_, more...),
          "launching the portable attention kernel");
    splits.merge(grid_.is_on_hopper, stream_);
  }

  PortableParams params;
  SplitResults splits;

 private:
  const PortableGrid& grid_;
  Stream stream_;
};

}  // namespace

void launch_portable(const FlashNormAttentionArguments& arguments, const AttentionConfig& config,
                     const AttentionWorkspace& parts, Stream stream) {
  PortableLaunch launch(arguments.inputs, {}, config.by_query, parts.splits, stream);
  launch.params.options = options_of(arguments.norms);
  float* lse = launch.params.new_lse = floats_of(arguments.log_sums);
  launch.want(0, arguments.output,
              launch.splits.attention(arguments.output, arguments.inputs, lse));
  if (config.by_query.shape.decodes()) {
    launch.run(launch_decode_attention);
    return;
  }
  const auto optional = [&](const std::optional<Heads>& view) {
    return by_sequence(view.value_or(Heads{}), launch.params.own.sequences);
  };
  launch.run(
      launch_portable_forward,
      PortableNorms{.pre_norm = lower(arguments.norms.pre_norm.value_or(Norm{})),
                    .post_norm = lower(arguments.norms.post_norm.value_or(Norm{})),
                    .normalized = optional(arguments.normalized),
                    .attended = optional(arguments.attended),
                    .statistics = {floats_of(arguments.pre_mean), floats_of(arguments.pre_rstd),
                                   floats_of(arguments.post_rstd)}});
}

// The keys go first, since the gradient of n may overwrite n.
void launch_portable(const FlashNormAttentionBackwardArguments& arguments,
                     const AttentionConfig& config, const AttentionWorkspace& parts,
                     const LongBackwardPlan& plan, const LongBackwardPlan::Attention& attention,
                     Stream stream) {
  AttentionInputs inputs = arguments.inputs;
  inputs.q = attention.n;
  const auto launch_of = [&](const PortableGrid& grid) {
    PortableLaunch launch(inputs, attention.grad_z, grid, parts.splits, stream);
    launch.params.lse = floats_of(arguments.log_sums);
    launch.params.dots = plan.dots.value_or(nullptr);
    return launch;
  };
  const std::array of_keys{arguments.gradients.k, arguments.gradients.v};
  for (int next = 0; next < 2;) {
    PortableLaunch launch = launch_of(config.by_key);
    int wanted = 0;
    for (; next < 2 && wanted < config.by_key.shape.results(); ++next) {
      if (const std::optional<Heads>& gradient = of_keys.at(next)) {
        launch.want_gradient(next, *gradient);
        ++wanted;
      }
    }
    if (wanted > 0) {
      launch.run(launch_key_gradients);
    }
  }
  if (attention.whole_grad_n) {
    PortableLaunch launch = launch_of(config.by_query);
    launch.params.options = options_of(arguments.norms);
    launch.want_gradient(0, *attention.whole_grad_n);
    launch.params.padded[0] = attention.padded_grad_q;
    launch.run(launch_query_gradients);
  }
}

}  // namespace freenorm::detail
