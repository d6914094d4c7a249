// FlashNormAttention's forward pass for every GPU from Ampere on.
//
// With a norm, a CTA takes all the heads of its queries, so it exchanges nothing. An SM has two or
// three CTAs, and one multiplies while another waits for memory.
#include "attention/activate.cuh"
#include "attention/portable/sweep.cuh"
#include "attention/portable/token_norms.cuh"
#include "attention/softmax.cuh"

namespace freenorm::detail {
namespace {

// One warp's work on one head.
template <class Element, PortablePass kPass, int kSize>
class AttendingWarp {
  using Steps = Sweep<Element, kPass, kSize>;
  static constexpr int kSheets = Steps::kSheets;
  static constexpr bool kHasNorms = kPass == PortablePass::kBlock;
  using Norms = TokenNorms<Element, kSize>;
  using Scores = Accumulator<Steps::kStep>;

 public:
  FREENORM_DEVICE AttendingWarp(const PortableParams& params, const PortableNorms& results,
                                Steps& sweep, const Norms& norms, int head)
      : params_(params), results_(results), sweep_(sweep), norms_(norms), head_(head) {
    unrolled<kSheets>([&](int sheet) { softmax_[sheet] = OnlineSoftmax::of_scale(params.scale); });
  }

  FREENORM_DEVICE void run() {
    sweep_.load_own_rows(sweep_.own_run(head_));
    if (kHasNorms && params_.options.has_pre_norm) {
      norms_.apply_pre_norm(sweep_.own_rows(0), head_);
    }
    sweep_.for_each_step(head_, [&](const Step& step, const auto& stage)
                                    FREENORM_INLINE_LAMBDA { attend(step, stage); });
    if (kHasNorms && params_.options.has_post_norm && head_ + 1 == sweep_.heads().end) {
      norms_.prefetch_for_finish(head_);
    }
    unrolled<kSheets>([&](int sheet) FREENORM_INLINE_LAMBDA { finish(sheet); });
  }

 private:
  FREENORM_DEVICE void attend(const Step& step, const typename Steps::Stage& keys) {
    const std::int64_t size = params_.own.first.head_size;
    Scores scores[kSheets] = {};
    add_scores<Element>(scores, sweep_.own_rows(0), keys.first, size);
    to_probs(step, scores);
    PackedFragment<Steps::kStep> probs[kSheets];
    unrolled<kSheets>([&](int sheet) { probs[sheet] = pack<Element>(scores[sheet]); });
    add_weighted<Element>(rows_, probs, keys.second, size);
  }

  // The probs lack dropout's factor, which the rows get at the end.
  FREENORM_DEVICE void to_probs(const Step& step, Scores (&scores)[kSheets]) {
    if (params_.softmax) {
      unrolled<kSheets>([&](int sheet) {
        OnlineSoftmax::apply_sign(scores[sheet], params_.scale);
        sweep_.mask(step, sheet, -INFINITY, scores[sheet]);
      });
      unrolled<kSheets>([&](int sheet) {
        softmax_[sheet].to_probs(scores[sheet]);
        softmax_[sheet].rescale(rows_[sheet]);
      });
    } else {
      // Each activation is zero at zero.
      unrolled<kSheets>([&](int sheet) { sweep_.mask(step, sheet, 0, scores[sheet]); });
      with_score_activation(params_.activation, params_.scale, [&](auto activation) {
        unrolled<kSheets>([&](int sheet) { activate(scores[sheet], activation); });
      });
    }
    if (params_.dropout.is_present()) {
      unrolled<kSheets>([&](int sheet) { sweep_.dropped(step, sheet).hide(scores[sheet]); });
    }
  }

  FREENORM_DEVICE void finish(int sheet) {
    Accumulator<kSize>& rows = rows_[sheet];
    const RowRun run = sweep_.own_run(head_).from(sheet * kWarpRows);
    const auto shared = sweep_.own_rows(0).from(sheet * kWarpRows);
    const float kept_factor = params_.dropout.kept_factor;
    if (params_.softmax) {
      record(run, softmax_[sheet].finish(rows, kept_factor));
    } else if (params_.dropout.is_present()) {
      scale_rows(rows, PerRow<float>{kept_factor, kept_factor});
    }
    // The attention takes the place of n, from where it can be saved.
    const bool saves = results_.attended.data != nullptr;
    if (saves || params_.options.inner_residual) {
      for_each_strip(rows, [&](Strip& strip, int first) {
        const Strip n = unpack<Element>(shared.read_packed(first));
        if (saves) {
          shared.template write<Element>(strip, first);
        }
        if (params_.options.inner_residual) {
          strip += n;
        }
      });
    }
    if (saves) {
      shared.store(results_.attended, run);
    }
    if (kHasNorms && params_.options.has_post_norm) {
      norms_.prepare_to_hold(rows, head_);
      shared.template write<Float16>(rows);
      shared.store(params_.results[0].view, run);
      return;
    }
    if (params_.options.outer_residual) {
      shared.template fetch<kWarpRows>(params_.own.first, run);
      shared.template add_to<Element>(rows);
    }
    sweep_.store(rows, params_.results[0], sweep_.own_run(head_), sheet);
  }

  FREENORM_DEVICE void record(const RowRun& run, SoftmaxTotal own) const {
    if (const SplitParts& parts = params_.results[0].parts; parts.exist()) {
      store_total(parts, blockIdx.y, run, own);
    } else if (params_.new_lse != nullptr && quad_lane() < kHalves && run.has(own_row())) {
      params_.new_lse[head_ * params_.tokens + run.token(own_row())] =
          own.lse(softmax_rate(params_.scale));
    }
  }

  const PortableParams& params_;
  const PortableNorms& results_;
  Steps& sweep_;
  const Norms& norms_;
  int head_;
  OnlineSoftmax softmax_[kSheets];
  Accumulator<kSize> rows_[kSheets] = {};
};

template <class Element, PortablePass kPass, int kSize>
__global__ __launch_bounds__(
    kPortableThreads,
    Sweep<Element, kPass, kSize>::
        kCtasPerSm) void portable_attention_forward(const __grid_constant__ PortableParams params,
                                                    const __grid_constant__ PortableNorms results) {
  constexpr bool kHasNorms = kPass == PortablePass::kBlock;
  Sweep<Element, kPass, kSize>::run(params, [&](auto& sweep) FREENORM_INLINE_LAMBDA {
    const Range heads = sweep.heads();
    TokenNorms<Element, kSize> norms(params, results, sweep.own_run(heads.begin),
                                     sweep.own_floats(heads.size()));
    if (kHasNorms && params.options.has_pre_norm) {
      norms.measure_queries(sweep.own_rows(0));
    }
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
      AttendingWarp<Element, kPass, kSize>(params, results, sweep, norms, head).run();
    }
    if (kHasNorms && params.options.has_post_norm) {
      norms.finish();
    }
  });
}

template <PortablePass kPass>
cudaError_t launch(const PortableParams& params, dim3 ctas, cudaStream_t stream,
                   const PortableNorms& norms) {
  return launch_sweep<kPass>(
      [&]<class Element, int kSize>() {
        return &portable_attention_forward<Element, kPass, kSize>;
      },
      ctas, stream, params, norms);
}

}  // namespace

cudaError_t launch_portable_forward(const PortableParams& params, dim3 ctas, cudaStream_t stream,
                                    const PortableNorms& norms) {
  return params.options.has_pre_norm || params.options.has_post_norm
             ? launch<PortablePass::kBlock>(params, ctas, stream, norms)
             : launch<PortablePass::kForward>(params, ctas, stream, norms);
}

}  // namespace freenorm::detail
