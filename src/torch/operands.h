// Presents PyTorch's tensors to the core as views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "freenorm/views.h"
#include "host/validate.h"

namespace freenorm::detail {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Results = std::tuple<Tensor, Tensor>;

// Python sees a ValueError or a RuntimeError.
void raise_unless_ok(const Status& status);

// The operands of one call. Leading dimensions become rows. A tensor that the kernels cannot read
// where it lies is packed into a copy, which lives as long as this object. For planning, the views
// are the same, but nothing is allocated or copied.
class Operands {
 public:
  // Every tensor must be on the device of `x`.
  Operands(const Tensor& x, Purpose purpose);

  ConstMatrix matrix(const Tensor& tensor);
  ConstMatrix weight(const Tensor& tensor);  // May also stay column-major.
  std::optional<ConstMatrix> matrix(const OptionalTensor& tensor);
  std::optional<ConstVector> vector(const OptionalTensor& tensor);

  // A new tensor with the leading dimensions of x.
  Matrix result(std::int64_t columns, ScalarType dtype);

  // The first two results. An empty tensor stands in for a second one that was never made.
  [[nodiscard]] Results results() const;

  [[nodiscard]] const std::vector<Tensor>& all_results() const { return results_; }

  Workspace workspace(std::size_t bytes);

 private:
  ConstMatrix packed_copy(const Tensor& tensor);
  [[nodiscard]] std::optional<ConstMatrix> in_place(const Tensor& tensor) const;

  const Tensor& x_;
  Purpose purpose_;
  std::vector<Tensor> temporaries_;
  std::vector<Tensor> results_;
};

}  // namespace freenorm::detail
