// The kernels that transform the heads of a call of norm_linear.
#pragma once

#include <span>

#include "gemm/epilogues/transform_heads_params.h"
#include "host/heads/planner.h"
#include "host/runtime/row_batches.h"

namespace freenorm::detail {

// The heads of one row batch. `linears` are the call's linears that have outputs, with all their
// rows.
class HeadProjection {
 public:
  HeadProjection(const HeadTransform& heads, const std::optional<HeadSaves>& saves,
                 const HeadsProblem& problem, std::span<const Linear> linears, RowBatch batch,
                 Stream stream);

  // Gathers any angles into `angles`, and returns the parameters of the epilogue that reads them.
  [[nodiscard]] TransformHeadsParams prepare_epilogue(void* angles) const;

  [[nodiscard]] bool has_heads(std::size_t linear) const { return heads_of(linear).key_end > 0; }

  // Transforms the heads in place, once the outputs have the products and their biases.
  void transform_outputs() const;

  // Makes one linear's output from its product, which lacks the bias.
  void finish(std::size_t linear, const ConstMatrix& product) const;

 private:
  [[nodiscard]] LinearHeads heads_of(std::size_t linear) const;

  [[nodiscard]] HeadSaves saves_of(const LinearHeads& heads) const;

  HeadParams transform_;
  HeadSaves saves_;  // The batch's rows. They have null data when absent.
  const HeadsProblem& problem_;
  std::span<const Linear> linears_;
  RowBatch batch_;
  Stream stream_;
};

}  // namespace freenorm::detail
