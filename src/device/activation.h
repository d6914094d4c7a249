// The activations, without a branch or a call. Each keeps a NaN.
#pragma once

#include <cmath>
#include <initializer_list>

#include "device/portable.h"
#include "freenorm/activation.h"

namespace freenorm::detail {

// x * sigmoid(logit). Unlike the hardware's tanh, this keeps its relative accuracy in the tail.
FREENORM_HOST_DEVICE float times_sigmoid(float x, float logit) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1.0F + __expf(-logit));
#else
  return x / (1.0F + std::exp(-logit));
#endif
}

// The standard normal distribution function. erff takes twice the instructions, and more registers
// than a consumer has. Here the tail past |x| is 2^p(|x|), where p is a minimax fit on [0, 6] with
// a relative error of 7e-6 in the tail, and falls steadily after that.
FREENORM_HOST_DEVICE float normal_cdf(float x) {
  const float t = fabsf(x);
  float p = -1.79376631e-6F;
  for (const float coefficient : {6.07259148e-5F, -9.23184121e-4F, 8.47684231e-3F, -5.3890931e-2F,
                                  -0.458541589F, -1.15121437F, -1.0F}) {
    p = fmaf(p, t, coefficient);
  }
  const float tail = exp2f(p);
  return x > 0 ? 1 - tail : tail;
}

// Calls `use` with a function from float to float, so that a loop in `use` has no branch. For kNone
// it does nothing.
template <class Use>
FREENORM_HOST_DEVICE void with_activation(Activation activation, Use use) {
  constexpr float kTanhLinear = 1.59576912F;  // 2 * sqrt(2 / pi), as 1 + tanh(u) = 2 * sigmoid(2u).
  constexpr float kTanhCubic = 0.044715F * kTanhLinear;
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return use([](float x) { return x < 0 ? 0 : x; });
    case Activation::kRelu2:
      return use([](float x) { return x < 0 ? 0 : x * x; });
    case Activation::kLeakyRelu:
      return use([](float x) { return x < 0 ? 0.01F * x : x; });
    case Activation::kGelu:
      return use([](float x) { return x * normal_cdf(x); });
    case Activation::kGeluTanh:
      return use(
          [=](float x) { return times_sigmoid(x, x * fmaf(x * x, kTanhCubic, kTanhLinear)); });
    case Activation::kSilu:
      return use([](float x) { return times_sigmoid(x, x); });
    case Activation::kHardswish:
      return use([](float x) { return x * (fminf(fmaxf(x + 3, 0), 6) * (1.0F / 6)); });
  }
}

}  // namespace freenorm::detail
