// The activations, without a branch or a call. Each keeps a NaN.
#pragma once

#include <cfloat>
#include <cmath>
#include <initializer_list>
#include <type_traits>

#include "device/portable.h"
#include "freenorm/activation.h"
#include "freenorm/views.h"

namespace freenorm::detail {

inline constexpr float kLog2E = 1.44269504F;

// Takes one special-function instruction, where a sigmoid takes two.
FREENORM_HOST_DEVICE float quick_tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::tanh(x);
#endif
}

// x * sigmoid(logit), where `exponent` is -logit * kLog2E. Unlike the hardware's tanh, this keeps
// its relative accuracy in the tail, where most of an MLP's inputs lie.
FREENORM_HOST_DEVICE float times_sigmoid(float x, float exponent) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1.0F + exp2f(exponent));
#else
  return x / (1.0F + std::exp2(exponent));
#endif
}

// The derivative of times_sigmoid with respect to x. `rate` is the logit's derivative.
FREENORM_HOST_DEVICE float slope_of_times_sigmoid(float x, float exponent, float rate) {
  const float sigmoid = times_sigmoid(1, exponent);
  return fmaf(x * fmaf(-sigmoid, sigmoid, sigmoid), rate, sigmoid);
}

FREENORM_HOST_DEVICE float polynomial(float x, std::initializer_list<float> coefficients) {
  float value = *coefficients.begin();
  for (const float* next = coefficients.begin() + 1; next != coefficients.end(); ++next) {
    value = fmaf(value, x, *next);
  }
  return value;
}

// A symmetric distribution function, whose tail past |x| is 2^p(|x|). The polynomials below are
// minimax fits up to about 6, and fall steadily after that.
FREENORM_HOST_DEVICE float cdf_from_tail(float x, std::initializer_list<float> p) {
  const float tail = exp2f(polynomial(fabsf(x), p));
  return x > 0 ? 1 - tail : tail;
}

// The standard normal distribution function. erff takes twice the instructions, and more registers
// than a consumer has. The tail's relative error is 7e-6, or for 16 bits 7e-5 * (1 + x^2): a
// seventh of what rounding x and the result to fp16 may change.
template <DType kResult>
FREENORM_HOST_DEVICE float normal_cdf(float x) {
  if constexpr (kResult == DType::kFloat32) {
    return cdf_from_tail(x, {-1.79376631e-6F, 6.07259148e-5F, -9.23184121e-4F, 8.47684231e-3F,
                             -5.3890931e-2F, -0.458541589F, -1.15121437F, -1.0F});
  } else {
    return cdf_from_tail(
        x, {-2.80825056e-4F, 5.54345038e-3F, -4.78097146e-2F, -0.463743348F, -1.14988587F, -1.0F});
  }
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

template <DType kResult>
struct Gelu {
  FREENORM_HOST_DEVICE float operator()(float x) const { return x * normal_cdf<kResult>(x); }
  static FREENORM_HOST_DEVICE float slope(float x) {
    // log2 of the normal density's peak: -log2(2 * pi) / 2.
    constexpr float kLogPeak = -1.32574806F;
    constexpr float kDecay = -0.721347520F;  // -log2(e) / 2
    return fmaf(x, exp2f(fmaf(kDecay * x, x, kLogPeak)), normal_cdf<kResult>(x));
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
  FREENORM_HOST_DEVICE float operator()(float x) const { return times_sigmoid(x, exponent(x)); }
  static FREENORM_HOST_DEVICE float slope(float x) {
    constexpr float kFlatSquare = 1e4F;  // Keeps the rate finite where the sigmoid is flat.
    const float rate = fmaf(fminf(x * x, kFlatSquare), 3 * kTanhCubic, kTanhLinear);
    return slope_of_times_sigmoid(x, exponent(x), rate);
  }

 private:
  static FREENORM_HOST_DEVICE float exponent(float x) {
    return x * fmaf(x * x, -kLog2E * kTanhCubic, -kLog2E * kTanhLinear);
  }
};

// A sigmoid's two special-function instructions take longer than a short polynomial. Its relative
// error in the tail is 6e-4 * (1 + x^2), a sixth of what rounding x and the result to bf16 may
// change, and never over 2e-3 but for an absolute 2e-7.
struct GeluTanhForBFloat16 : GeluTanh {
  FREENORM_HOST_DEVICE float operator()(float x) const {
    return x *
           cdf_from_tail(x, {-6.35992005e-3F, -9.24204925e-3F, -0.500716004F, -1.13976495F, -1.0F});
  }
};

struct Silu {
  FREENORM_HOST_DEVICE float operator()(float x) const { return times_sigmoid(x, -kLog2E * x); }
  static FREENORM_HOST_DEVICE float slope(float x) {
    return slope_of_times_sigmoid(x, -kLog2E * x, 1);
  }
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
// kNone it does nothing. Each instruction for an element costs a GEMM about a hundredth of its
// time, so a value that will be rounded to `kResult` is computed no better than that needs.
template <DType kResult = DType::kFloat32, class Use>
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
      return use(Gelu<kResult>{});
    case Activation::kGeluTanh:
      return use(std::conditional_t < kResult == DType::kBFloat16, GeluTanhForBFloat16,
                 GeluTanh > {});
    case Activation::kSilu:
      return use(Silu{});
    case Activation::kHardswish:
      return use(Hardswish{});
  }
}

// Calls `use` with the activation's function object, which for kNone is Identity.
template <DType kResult = DType::kFloat32, class Use>
FREENORM_HOST_DEVICE void with_activation_or_identity(Activation activation, Use use) {
  bool used = false;
  with_activation<kResult>(activation, [&](auto function) {
    used = true;
    use(function);
  });
  // This does not test for kNone, since ptxas must see that no path goes around a wait in `use`.
  if (!used) {
    use(Identity{});
  }
}

}  // namespace freenorm::detail
