// What both backward kernels compute in a step: the probs again, and the gradient of the scores.
#pragma once

#include "attention/activate.cuh"
#include "attention/portable/sweep.cuh"
#include "norm/fragment_norm.cuh"

namespace freenorm::detail {

// Softmax's terms for the queries of a pair of scores.
struct PairTerms {
  float2 lse;
  float2 dots;
};

// Both are transposed if the CTA owns keys. The probs lack dropout's factor.
template <class Element, class Steps>
struct ScoreGradients {
  static constexpr int kSheets = Steps::kSheets;
  using Scores = Accumulator<Steps::kStep>;

  PackedFragment<Steps::kStep> probs[kSheets];
  PackedFragment<Steps::kStep> grad_scores[kSheets];

  // Called by a whole warp. `terms(sheet, group, half)` gives the PairTerms. Without
  // `needs_gradient`, `grad_scores` is unspecified.
  template <class Terms>
  FREENORM_DEVICE ScoreGradients(const PortableParams& params, const Steps& sweep, const Step& step,
                                 const typename Steps::Stage& stage, bool needs_gradient,
                                 Terms terms) {
    const std::int64_t size = params.own.first.head_size;
    Scores scores[kSheets] = {};
    Scores gradient[kSheets] = {};
    add_scores<Element>(scores, sweep.own_rows(0), stage.first, size);
    if (needs_gradient) {
      add_scores<Element>(gradient, sweep.own_rows(1), stage.second, size);
    }
    const bool drops = params.dropout.is_present();
    typename Steps::Dropped dropped[kSheets];
    if (drops) {
      unrolled<kSheets>([&](int sheet) {
        dropped[sheet] = sweep.dropped(step, sheet);
        dropped[sheet].hide(gradient[sheet]);
        const float factor = params.dropout.kept_factor;
        scale_rows(gradient[sheet], PerRow<float>{factor, factor});
      });
    }
    if (params.softmax) {
      unrolled<kSheets>([&](int sheet) {
        scores[sheet].for_each([&](float2& pair, int group, int half) {
          const auto [lse, dots] = terms(sheet, group, half);
          float2& g = gradient[sheet].pairs[group][half];
          through_softmax(pair.x, g.x, lse.x, dots.x, params.scale);
          through_softmax(pair.y, g.y, lse.y, dots.y, params.scale);
        });
      });
    } else {
      with_score_activation(params.activation, params.scale, [&](auto activation) {
        unrolled<kSheets>([&](int sheet) { activate(scores[sheet], gradient[sheet], activation); });
      });
    }
    unrolled<kSheets>([&](int sheet) {
      sweep.mask(step, sheet, 0, scores[sheet], gradient[sheet]);
      if (drops) {
        dropped[sheet].hide(scores[sheet]);
      }
      probs[sheet] = pack<Element>(scores[sheet]);
      grad_scores[sheet] = pack<Element>(gradient[sheet]);
    });
  }

 private:
  // Turns a score into its prob, and the prob's gradient into the score's.
  static FREENORM_DEVICE void through_softmax(float& score, float& gradient, float lse, float dot,
                                              float scale) {
    score = exp2f(fmaf(score, scale * kLog2E, -lse));
    gradient = score * scale * (gradient - dot);
  }
};

}  // namespace freenorm::detail
