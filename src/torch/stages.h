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
    {"portable", Path::kPortable},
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

// A parameter with one dimension serves all rows. Any other has a vector for each sample.
inline bool is_per_sample(const OptionalTensor& tensor) { return tensor && tensor->dim() > 1; }

inline std::optional<ConstVector> if_shared(Operands& operands, const OptionalTensor& tensor) {
  return is_per_sample(tensor) ? std::nullopt : operands.vector(tensor);
}

inline std::optional<ConstMatrix> if_per_sample(Operands& operands, const OptionalTensor& tensor) {
  return is_per_sample(tensor) ? operands.matrix(tensor) : std::nullopt;
}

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
            .weight = if_shared(operands, weight),
            .eps = static_cast<float>(eps),
            .zero_centered = zero_centered};
  }

  Norm lowered(Operands& operands) const {
    Norm norm = without_bias(operands);
    norm.bias = if_shared(operands, bias);
    return norm;
  }

  // What `lowered` leaves out. Only an operator that passes this on takes such parameters.
  SampleAffine sample_affine(Operands& operands) const {
    return {.weight = if_per_sample(operands, weight), .bias = if_per_sample(operands, bias)};
  }
};

struct DropoutStage {
  double rate{};
  OptionalTensor seed;
  FREENORM_FIELDS(rate, seed)

  Dropout lowered(Operands& operands) const {
    return {.rate = static_cast<float>(rate), .seed = operands.seed(seed)};
  }
};

struct BranchStage {
  NormStage norm;
  OptionalTensor scale;
  DropoutStage dropout;
  FREENORM_FIELDS(norm, scale, dropout)

  Branch lowered(Operands& operands) const {
    return {.norm = norm.is_present ? std::optional(norm.lowered(operands)) : std::nullopt,
            .dropout = dropout.lowered(operands),
            .scale = operands.matrix(scale)};
  }
};

struct AddNormStage {
  NormStage norm;
  OptionalTensor residual;
  OptionalTensor post_residual;
  OptionalType sum_dtype;
  ScalarType output_dtype{};
  OptionalType copy_dtype;
  bool rounds_saved_rows{};  // Python reads this when it chooses what to save.
  BranchStage branch;
  FREENORM_FIELDS(norm, residual, post_residual, sum_dtype, output_dtype, copy_dtype,
                  rounds_saved_rows, branch)
};

struct LinearResults {
  Tensors outputs;
  Tensors preactivations;
  FREENORM_FIELDS(outputs, preactivations)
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
