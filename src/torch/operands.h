// Presents PyTorch's tensors to the core as views.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "host/validate/validate.h"

namespace freenorm::detail {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalType = std::optional<ScalarType>;

inline OptionalType dtype_if(bool is_wanted, const Tensor& like) {
  return is_wanted ? OptionalType(like.scalar_type()) : std::nullopt;
}

// Python sees a ValueError or a RuntimeError.
void raise_unless_ok(const Status& status);

// The operands of one call. Leading dimensions become rows. A tensor that the kernels cannot read
// where it lies is packed into a copy, which lives as long as this object. For planning, the views
// are the same, but nothing is allocated or copied.
class Operands {
 public:
  // Every tensor must be on the device of `x`.
  Operands(const Tensor& x, Purpose purpose, const char* name = "x");

  ConstMatrix matrix(const Tensor& tensor);
  ConstMatrix weight(const Tensor& tensor);  // May also stay column-major.
  ConstVector vector(const Tensor& tensor);
  std::optional<ConstMatrix> matrix(const OptionalTensor& tensor);
  std::optional<ConstVector> vector(const OptionalTensor& tensor);
  // With three dimensions, it is a batch of 1.
  ConstHeads heads(const Tensor& tensor, bool must_be_matrix = false);
  std::optional<ConstHeads> heads(const OptionalTensor& tensor, bool must_be_matrix = false);
  std::optional<Offsets> offsets(const OptionalTensor& tensor);

  // These make new tensors: with the leading dimensions of x, and with one dimension.
  Matrix result(std::int64_t columns, ScalarType dtype);
  std::optional<Matrix> result(std::int64_t columns, OptionalType dtype);
  std::optional<Vector> vector_result(std::int64_t size, OptionalType dtype);
  Heads heads_result(const Tensor& like, ScalarType dtype);
  std::optional<Heads> heads_result(const Tensor& like, OptionalType dtype);

  // One fp32 value for each row of x.
  std::optional<Vector> statistic(bool is_wanted);

  // The results from the `kFirst` on, in the order in which they were asked for. Those that had no
  // dtype are none.
  template <std::size_t kCount, std::size_t kFirst = 0>
  [[nodiscard]] auto optional_results() const {
    return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::make_tuple(results_.at(kFirst + kIndex)...);
    }(std::make_index_sequence<kCount - kFirst>());
  }

  // The same, where the schema says that the first is always there.
  template <std::size_t kCount>
  [[nodiscard]] auto results() const {
    return std::tuple_cat(std::tuple(present_results().front()), optional_results<kCount, 1>());
  }

  [[nodiscard]] std::vector<Tensor> present_results() const;

  Workspace workspace(std::size_t bytes);

 private:
  void require_same_device(const Tensor& tensor) const;
  const void* packed_data(const Tensor& tensor);
  ConstMatrix packed_copy(const Tensor& tensor);
  void* add_result(const std::vector<std::int64_t>& sizes, ScalarType dtype);
  [[nodiscard]] std::optional<ConstMatrix> in_place(const Tensor& tensor) const;

  const Tensor& x_;
  Purpose purpose_;
  std::vector<Tensor> temporaries_;
  std::vector<OptionalTensor> results_;
};

}  // namespace freenorm::detail
