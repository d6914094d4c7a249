// The gradients of k and v, for every GPU from Ampere on. A CTA sweeps the queries of all the heads
// that share its keys.
#include "attention/portable/score_gradients.cuh"

namespace freenorm::detail {
namespace {

// With room for one result, only one may be wanted.
template <class Element, int kSize>
__global__ __launch_bounds__(kPortableThreads, 2) void portable_key_gradients(
    const __grid_constant__ PortableParams params) {
  using Steps = Sweep<Element, PortablePass::kKeyGradients, kSize>;
  constexpr int kSheets = Steps::kSheets;
  constexpr int kResults = PortableShape{PortablePass::kKeyGradients, kSize}.results();
  Steps::run(params, [&](Steps& sweep) FREENORM_INLINE_LAMBDA {
    const auto& [for_k, for_v] = params.results;
    const bool needs_k = for_k.view.data != nullptr;
    const bool needs_v = kResults == 1 ? !needs_k : for_v.view.data != nullptr;
    sweep.load_own_rows(sweep.own_run());

    Accumulator<kSize> totals[kResults][kSheets] = {};
    auto& grad_k = totals[0];
    auto& grad_v = totals[kResults - 1];
    const int last_head = sweep.heads().end - 1;
    sweep.for_each_step(last_head, [&](const Step& step,
                                       const auto& queries) FREENORM_INLINE_LAMBDA {
      const ScoreGradients<Element, Steps> found(
          params, sweep, step, queries, needs_k, [&](int, int group, int) {
            return PairTerms{*reinterpret_cast<float2*>(queries.lse + fragment_column(group)),
                             *reinterpret_cast<float2*>(queries.dots + fragment_column(group))};
          });
      if (needs_v) {
        add_weighted<Element>(grad_v, found.probs, queries.second, params.own.first.head_size);
      }
      if (needs_k) {
        add_weighted<Element>(grad_k, found.grad_scores, queries.first, params.own.first.head_size);
      }
    });

    unrolled<kSheets>([&](int sheet) FREENORM_INLINE_LAMBDA {
      if (needs_v) {
        const float factor = params.dropout.kept_factor;
        scale_rows(grad_v[sheet], PerRow<float>{factor, factor});
        sweep.store(grad_v[sheet], params.results[1], sweep.own_run(), sheet);
      }
      if (needs_k) {
        sweep.store(grad_k[sheet], params.results[0], sweep.own_run(), sheet);
      }
    });
  });
}

}  // namespace

cudaError_t launch_key_gradients(const PortableParams& params, dim3 ctas, cudaStream_t stream) {
  return launch_sweep<PortablePass::kKeyGradients>(
      [&]<class Element, int kSize>() { return &portable_key_gradients<Element, kSize>; }, ctas,
      stream, params);
}

}  // namespace freenorm::detail
