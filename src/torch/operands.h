// Presents PyTorch's tensors to the core as views.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "freenorm/backward.h"
#include "host/validate/checker.h"
#include "torch/record.h"

namespace freenorm::detail {

inline OptionalType dtype_if(bool is_wanted, ScalarType dtype) {
  return is_wanted ? OptionalType(dtype) : std::nullopt;
}

// Python sees a ValueError or a RuntimeError.
void raise_unless_ok(const Status& status);

// The operands of one call. Leading dimensions become rows. A tensor that the kernels cannot read
// where it lies is packed into a copy, which lives as long as this object. For planning, the views
// are the same, but nothing is allocated or copied.
class Operands {
 public:
  // Every tensor must be on the device of `x`.
  Operands(const Tensor& x, Purpose purpose, const char* name);

  ConstMatrix matrix(const Tensor& tensor);
  ConstMatrix weight(const Tensor& tensor);  // A weight may also stay column-major.
  ConstVector vector(const Tensor& tensor);
  Mask mask(const Tensor& tensor);  // The tensor's dtype is bool.
  std::optional<ConstMatrix> matrix(const OptionalTensor& tensor);
  std::optional<ConstVector> vector(const OptionalTensor& tensor);
  // A tensor with three dimensions is a batch of 1.
  ConstHeads heads(const Tensor& tensor, bool must_be_matrix = false);
  std::optional<ConstHeads> heads(const OptionalTensor& tensor, bool must_be_matrix = false);
  // Takes [..., heads, head size], with any number of leading dimensions.
  ConstHeads token_heads(const Tensor& tensor, bool must_be_matrix = false);
  std::optional<Offsets> offsets(const OptionalTensor& tensor);
  // Takes the result of the operator `mask_blocks`, which a plan does without.
  const void* mask_blocks(const OptionalTensor& tensor, std::size_t bytes);
  const std::uint64_t* seed(const OptionalTensor& tensor);  // Null if there is none.

  // Each of these allocates `tensor`, and returns a view of it. An optional result is made only if
  // it has a dtype. A matrix has the leading dimensions of x.
  Matrix result(Tensor& tensor, std::int64_t columns, ScalarType dtype);
  Vector vector_result(Tensor& tensor, std::int64_t size, ScalarType dtype);
  Heads heads_result(Tensor& tensor, const Tensor& like, ScalarType dtype);
  std::optional<Matrix> result(OptionalTensor& tensor, std::int64_t columns, OptionalType dtype);
  std::optional<Vector> vector_result(OptionalTensor& tensor, std::int64_t size,
                                      OptionalType dtype);
  std::optional<Heads> heads_result(OptionalTensor& tensor, const Tensor& like, OptionalType dtype);
  // This result has the sizes `last`, which are its columns, in place of x's last `replaced` sizes.
  Matrix result_ending_in(Tensor& tensor, std::size_t replaced,
                          std::initializer_list<std::int64_t> last, ScalarType dtype);
  // This result has the shape of `like`, which must be present if there is a dtype.
  std::optional<Matrix> result_like(OptionalTensor& tensor, const OptionalTensor& like,
                                    OptionalType dtype);
  // A statistic has one fp32 value for each row of x.
  std::optional<Vector> statistic(OptionalTensor& tensor, bool is_wanted);

  void* words_result(Tensor& tensor, std::size_t bytes);  // A vector of int32.

  Workspace workspace(std::size_t bytes);

 protected:
  [[nodiscard]] std::int32_t device_index() const { return device_index_; }
  [[nodiscard]] Purpose purpose() const { return purpose_; }

 private:
  void require_same_device(const Tensor& tensor) const;
  const void* packed_data(const Tensor& tensor);
  ConstMatrix packed_copy(const Tensor& tensor);
  void* allocate_result(Tensor& tensor, torch::headeronly::IntHeaderOnlyArrayRef sizes,
                        ScalarType dtype);
  [[nodiscard]] std::optional<ConstMatrix> in_place(const Tensor& tensor) const;

  const Tensor& x_;
  ConstMatrix x_shape_;  // Has no data. It is empty if x is a mask.
  std::int32_t device_index_;
  Purpose purpose_;
  std::vector<Tensor> temporaries_;
};

}  // namespace freenorm::detail
