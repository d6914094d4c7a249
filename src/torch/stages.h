// The stages of python/freenorm/_calls/stages.py, and their translation into the core's terms.
#pragma once

#include <array>
#include <utility>

#include "freenorm/freenorm.h"
#include "torch/operands.h"

namespace freenorm::detail {

// Python passes an index into each of these lists, and a test compares their names with its own.
inline constexpr auto kActivations = std::to_array<std::pair<const char*, Activation>>({
    {"None", Activation::kNone},
    {"relu", Activation::kRelu},
    {"relu2", Activation::kRelu2},
    {"leaky_relu", Activation::kLeakyRelu},
    {"gelu", Activation::kGelu},
    {"gelu_tanh", Activation::kGeluTanh},
    {"silu", Activation::kSilu},
    {"hardswish", Activation::kHardswish},
});
inline constexpr auto kPaths = std::to_array<std::pair<const char*, Path>>({
    {"fastest", Path::kFastest},
    {"fused", Path::kFused},
    {"one_tile", Path::kOneTile},
    {"cluster", Path::kCluster},
    {"global", Path::kGlobal},
    {"unfused", Path::kUnfused},
    {"lazy", Path::kLazy},
    {"decode", Path::kDecode},
});

inline Activation activation_of(std::int64_t index) { return kActivations.at(index).second; }

// `fields` is empty, or has the fields of PlanRequest in order.
inline PlanRequest request_of(const Integers& fields) {
  if (fields.empty()) {
    return {};
  }
  const auto field = [&](std::size_t index) { return static_cast<int>(fields.at(index)); };
  return {kPaths.at(field(0)).second, field(1), field(2), field(3), field(4), field(5)};
}

struct LinearsStage {
  Tensors weights;
  Tensors biases;
  FREENORM_FIELDS(weights, biases)

  std::optional<ConstVector> bias(Operands& operands, std::size_t index) const {
    if (biases.empty() || biases.at(index).numel() == 0) {
      return std::nullopt;
    }
    return operands.vector(biases[index]);
  }
};

struct NormStage {
  OptionalTensor weight;
  OptionalTensor bias;
  bool is_present{};
  bool subtracts_mean{};
  double eps{};
  bool zero_centered{};
  FREENORM_FIELDS(weight, bias, is_present, subtracts_mean, eps, zero_centered)

  // The gradient of a norm's input does not depend on its bias.
  Norm without_bias(Operands& operands) const {
    return {.kind = subtracts_mean ? NormKind::kLayer : NormKind::kRms,
            .weight = operands.vector(weight),
            .eps = static_cast<float>(eps),
            .zero_centered = zero_centered};
  }

  Norm lowered(Operands& operands) const {
    Norm norm = without_bias(operands);
    norm.bias = operands.vector(bias);
    return norm;
  }
};

struct AddNormStage {
  NormStage norm;
  OptionalTensor residual;
  OptionalTensor post_residual;
  OptionalType sum_dtype;
  ScalarType output_dtype{};
  FREENORM_FIELDS(norm, residual, post_residual, sum_dtype, output_dtype)
};

// The arguments of every forward operator but attention.
template <class Link, class Saves>
struct ForwardArguments {
  Tensor x;
  Link link;
  Integers request;
  Saves saves{};
  FREENORM_FIELDS(x, link, request, saves)
};

}  // namespace freenorm::detail
