// The activations, without a branch or a call. Each keeps a NaN.
#pragma once

#include <cfloat>
#include <cmath>
#include <initializer_list>
#include <type_traits>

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

// The derivative of times_sigmoid with respect to x. `rate` is the logit's derivative.
FREENORM_HOST_DEVICE float slope_of_times_sigmoid(float x, float logit, float rate) {
  const float sigmoid = times_sigmoid(1, logit);
  return fmaf(x * fmaf(-sigmoid, sigmoid, sigmoid), rate, sigmoid);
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

// The tanh form of GELU is x * sigmoid(kTanhLinear * x + kTanhCubic * x^3).
inline constexpr float kTanhLinear = 1.59576912F;  // 2 * sqrt(2 / pi)
inline constexpr float kTanhCubic = 0.044715F * kTanhLinear;

// Each activation is a function object from float to float, and has its derivative as `slope`.
struct Identity {
  FREENORM_HOST_DEVICE float operator()(float x) const { return x; }
  static FREENORM_HOST_DEVICE float slope(float /*x*/) { return 1; }
};

struct Relu {
  FREENORM_HOST_DEVICE float operator()(float x) const { return x < 0 ? 0 : x; }
  static FREENORM_HOST_DEVICE float slope(float x) { return x <= 0 ? 0 : 1; }
};

struct Relu2 {
  FREENORM_HOST_DEVICE float operator()(float x) const { return x < 0 ? 0 : x * x; }
  static FREENORM_HOST_DEVICE float slope(float x) { return x < 0 ? 0 : 2 * x; }
};

struct LeakyRelu {
  static constexpr float kLeak = 0.01F;

  FREENORM_HOST_DEVICE float operator()(float x) const { return x < 0 ? kLeak * x : x; }
  static FREENORM_HOST_DEVICE float slope(float x) { return x > 0 ? 1 : kLeak; }
};

struct Gelu {
  FREENORM_HOST_DEVICE float operator()(float x) const { return x * normal_cdf(x); }
  static FREENORM_HOST_DEVICE float slope(float x) {
    // log2 of the normal density's peak: -log2(2 * pi) / 2.
    constexpr float kLogPeak = -1.32574806F;
    constexpr float kDecay = -0.721347520F;  // -log2(e) / 2
    return fmaf(x, exp2f(fmaf(kDecay * x, x, kLogPeak)), normal_cdf(x));
  }
};

struct Hardswish {
  FREENORM_HOST_DEVICE float operator()(float x) const {
    return x * (fminf(fmaxf(x + 3, 0), 6) * (1.0F / 6));
  }
  static FREENORM_HOST_DEVICE float slope(float x) {
    // Both sides are computed before the choice, or each element would get a branch.
    const float inside = fmaf(x, 1.0F / 3, 0.5F);
    const float outside = x > 0 ? 1 : 0;
    return fabsf(x) >= 3 ? outside : inside;
  }
};

// Attention has quicker forms of GeluTanh and Silu. See attention/score_activation.h.
struct GeluTanh {
  FREENORM_HOST_DEVICE float operator()(float x) const { return times_sigmoid(x, logit(x)); }
  static FREENORM_HOST_DEVICE float slope(float x) {
    constexpr float kFlatSquare = 1e4F;  // Keeps the rate finite where the sigmoid is flat.
    const float rate = fmaf(fminf(x * x, kFlatSquare), 3 * kTanhCubic, kTanhLinear);
    return slope_of_times_sigmoid(x, logit(x), rate);
  }

 private:
  static FREENORM_HOST_DEVICE float logit(float x) {
    return x * fmaf(x * x, kTanhCubic, kTanhLinear);
  }
};

struct Silu {
  FREENORM_HOST_DEVICE float operator()(float x) const { return times_sigmoid(x, x); }
  static FREENORM_HOST_DEVICE float slope(float x) { return slope_of_times_sigmoid(x, x, 1); }
};

// Returns the gradient of the input `x`. As in PyTorch, ReLU cuts off even an infinite gradient.
template <class Function>
FREENORM_HOST_DEVICE float chain(float grad, float x) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return x <= 0 ? 0 : grad;
  } else {
    return grad * Function::slope(x);
  }
}

// Clamps -inf to a finite value. An input that was saved in fp16 may have overflowed. At -inf, a
// slope of 0 would come out as NaN.
FREENORM_HOST_DEVICE float without_overflow(float x) { return x < -FLT_MAX ? -FLT_MAX : x; }

// Calls `use` with the activation's function object, so that a loop in `use` has no branch. For
// kNone it does nothing.
template <class Use>
FREENORM_HOST_DEVICE void with_activation(Activation activation, Use use) {
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return use(Relu{});
    case Activation::kRelu2:
      return use(Relu2{});
    case Activation::kLeakyRelu:
      return use(LeakyRelu{});
    case Activation::kGelu:
      return use(Gelu{});
    case Activation::kGeluTanh:
      return use(GeluTanh{});
    case Activation::kSilu:
      return use(Silu{});
    case Activation::kHardswish:
      return use(Hardswish{});
  }
}

// Calls `use` with the activation's function object, which for kNone is Identity.
template <class Use>
FREENORM_HOST_DEVICE void with_activation_or_identity(Activation activation, Use use) {
  bool used = false;
  with_activation(activation, [&](auto function) {
    used = true;
    use(function);
  });
  // This does not test for kNone, since ptxas must see that no path goes around a wait in `use`.
  if (!used) {
    use(Identity{});
  }
}

}  // namespace freenorm::detail
