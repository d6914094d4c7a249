// The gradient of n, for every GPU from Ampere on. Streaming kernels run the norms around it.
#include "attention/portable/score_gradients.cuh"

namespace freenorm::detail {
namespace {

// Softmax's terms for one of the warp's queries, or zeros if it has none.
FREENORM_DEVICE PairTerms terms_of(const PortableParams& params, const RowRun& queries, int row) {
  if (!params.softmax || !queries.has(row)) {
    return {};
  }
  const int index = queries.head * params.tokens + queries.token(row);
  return {{params.lse[index], params.lse[index]}, {params.dots[index], params.dots[index]}};
}

template <class Element, int kSize>
using QuerySweep = Sweep<Element, PortablePass::kQueryGradients, kSize>;

// One warp's work on one head.
template <class Element, int kSize>
FREENORM_DEVICE void find_grad_n(const PortableParams& params, QuerySweep<Element, kSize>& sweep,
                                 const RowRun& queries) {
  using Steps = QuerySweep<Element, kSize>;
  constexpr int kSheets = Steps::kSheets;
  PerRow<PairTerms> terms[kSheets];
  unrolled<kSheets>([&](int sheet) {
    const RowRun rows = queries.from(sheet * kWarpRows);
    terms[sheet] = {terms_of(params, rows, fragment_row(0)),
                    terms_of(params, rows, fragment_row(1))};
  });
  sweep.load_own_rows(queries);

  Accumulator<kSize> grad_n[kSheets] = {};
  sweep.for_each_step(queries.head, [&](const Step& step, const auto& keys) FREENORM_INLINE_LAMBDA {
    const ScoreGradients<Element, Steps> found(
        params, sweep, step, keys, true,
        [&](int sheet, int, int half) { return terms[sheet].half[half]; });
    add_weighted<Element>(grad_n, found.grad_scores, keys.first, params.own.first.head_size);
  });

  unrolled<kSheets>([&](int sheet) FREENORM_INLINE_LAMBDA {
    if (params.options.inner_residual && blockIdx.y == 0) {
      sweep.own_rows(1).from(sheet * kWarpRows).template add_to<Element>(grad_n[sheet]);
    }
    sweep.store(grad_n[sheet], params.results[0], queries, sheet);
  });
}

template <class Element, int kSize>
__global__ __launch_bounds__(
    kPortableThreads,
    QuerySweep<Element, kSize>::kCtasPerSm) void portable_query_gradients(const __grid_constant__
                                                                              PortableParams
                                                                                  params) {
  QuerySweep<Element, kSize>::run(params, [&](auto& sweep) FREENORM_INLINE_LAMBDA {
#pragma unroll 1
    for (int head = sweep.heads().begin; head < sweep.heads().end; ++head) {
      find_grad_n(params, sweep, sweep.own_run(head));
    }
  });
}

}  // namespace

cudaError_t launch_query_gradients(const PortableParams& params, dim3 ctas, cudaStream_t stream) {
  return launch_sweep<PortablePass::kQueryGradients>(
      [&]<class Element, int kSize>() { return &portable_query_gradients<Element, kSize>; }, ctas,
      stream, params);
}

}  // namespace freenorm::detail
