// Calls of every public operation on a simulated GPU, with random options, dtypes and layouts.
#pragma once

#include <array>
#include <random>

#include "device/built_dtypes.h"
#include "freenorm/freenorm.h"
#include "simulation.h"

namespace freenorm::detail {

struct Extents {
  std::int64_t m;
  std::int64_t k;
  std::int64_t n;
};

struct Outcome {
  Status status;
  Plan plan = {};
};

// The options depend only on the seed. Each call has just the workspace that its plan asks for.
class RandomCaller {
 public:
  RandomCaller(Simulation& gpu, unsigned seed) : gpu_(gpu), random_(seed) {}

  Outcome linear_norm(Extents extents);
  Outcome norm_linear(Extents extents);
  Outcome linear(Extents extents);
  Outcome product(Extents extents);
  Outcome linear_norm_backward(Extents extents);
  Outcome linear_activation_backward(Extents extents);
  Outcome activation_backward(Extents extents);
  Outcome normalize(Extents extents);
  Outcome normalize_backward(Extents extents);
  Outcome fold_backward(Extents extents);

  // With `m` queries and `n` keys in all.
  Outcome attention(Extents extents);
  Outcome attention_backward(Extents extents);
  Outcome wide_attention(Extents extents);  // In either direction.

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }
  DType half_or_fp32() { return one_in(3) ? DType::kFloat32 : dtype_; }

  template <class Value>
  std::optional<Value> maybe(Value value) {
    return one_in(2) ? std::optional(value) : std::nullopt;
  }

  Matrix matrix(std::int64_t rows, std::int64_t columns, DType dtype);
  Matrix weight(std::int64_t rows, std::int64_t columns);
  Vector vector(std::int64_t size, DType dtype);
  Norm norm(std::int64_t width);
  Projection projection(Extents extents);
  Heads heads_like(const ConstHeads& shape);
  FlashNormAttentionArguments attention_arguments(Extents extents);

  template <class Arguments>
  Outcome run(Status (*plan)(const Arguments&, Plan&, Stream),
              Status (*enqueue)(const Arguments&, Workspace, Stream), const Arguments& arguments);

  Simulation& gpu_;
  std::mt19937 random_;
  DType dtype_ = one_in(2) ? kBuiltDTypes.front() : kBuiltDTypes.back();
  bool transposes_weights_ = one_in(3);
  bool may_misalign_ = one_in(4);
};

struct SimulatedOperation {
  const char* name;
  Outcome (RandomCaller::*call)(Extents);
};

inline constexpr std::array<SimulatedOperation, 10> kMatrixOperations{{
    {"linear_norm", &RandomCaller::linear_norm},
    {"norm_linear", &RandomCaller::norm_linear},
    {"linear", &RandomCaller::linear},
    {"product", &RandomCaller::product},
    {"linear_norm_backward", &RandomCaller::linear_norm_backward},
    {"linear_activation_backward", &RandomCaller::linear_activation_backward},
    {"activation_backward", &RandomCaller::activation_backward},
    {"normalize", &RandomCaller::normalize},
    {"normalize_backward", &RandomCaller::normalize_backward},
    {"fold_backward", &RandomCaller::fold_backward},
}};

inline constexpr std::array<SimulatedOperation, 3> kAttentionOperations{{
    {"attention", &RandomCaller::attention},
    {"attention_backward", &RandomCaller::attention_backward},
    {"wide_attention", &RandomCaller::wide_attention},
}};

}  // namespace freenorm::detail
