// A [batch, tokens, heads, head_size] tensor on the GPU, within a margin of NaNs.
#pragma once

#include <vector>

#include "../norm/exact_norm.h"
#include "../support/gpu_checks.h"
#include "freenorm/attention.h"

namespace freenorm {

// The margin makes both strided.
enum class HeadOrder : bool { kWithinToken, kBeforeTokens };

// A token is counted through the whole batch, and a column through all heads.
class GuardedHeads {
 public:
  GuardedHeads(int batch, int tokens, int heads, int head_size, DType dtype, HeadOrder order)
      : batch_(batch),
        tokens_(tokens),
        heads_(heads),
        head_size_(head_size),
        planes_(order == HeadOrder::kBeforeTokens ? heads : 1),
        width_(heads / planes_ * head_size),
        matrix_(batch * planes_ * tokens, width_, kMargin, dtype) {}

  template <class ValueAt>
  void fill(ValueAt value_at) {
    matrix_.fill(by_row(value_at));
  }

  template <class ExpectedAt>
  void expect(const char* name, ExpectedAt expected_at) {
    expect_matrix(name, matrix_, by_row(expected_at));
  }

  [[nodiscard]] Heads view() const {
    const Matrix stored = matrix_.view();
    const std::int64_t plane = tokens_ * stored.row_stride;
    return {.data = stored.data,
            .dtype = stored.dtype,
            .batch = batch_,
            .tokens = tokens_,
            .heads = heads_,
            .head_size = head_size_,
            .head_stride = planes_ > 1 ? plane : head_size_,
            .token_stride = stored.row_stride,
            .batch_stride = planes_ * plane};
  }

  [[nodiscard]] GuardedMatrix& storage() { return matrix_; }

  [[nodiscard]] Row token(int index) const {
    Row values;
    for (int plane = 0; plane < planes_; ++plane) {
      const Row part = matrix_.row((index / tokens_ * planes_ + plane) * tokens_ + index % tokens_);
      values.insert(values.end(), part.begin(), part.end());
    }
    return values;
  }

  [[nodiscard]] std::vector<Row> tokens(int begin, int end) const {
    std::vector<Row> rows(end - begin);
    for (int index = begin; index < end; ++index) {
      rows[index - begin] = token(index);
    }
    return rows;
  }

 private:
  static constexpr int kMargin = 16;  // A warp stores this many rows at once.

  // Turns a function of a token and a column into one of the matrix's row and column.
  template <class Function>
  [[nodiscard]] auto by_row(Function function) const {
    return [this, function](int row, int column) {
      const int plane = row / tokens_;
      return function(plane / planes_ * tokens_ + row % tokens_, plane % planes_ * width_ + column);
    };
  }

  int batch_;
  int tokens_;
  int heads_;
  int head_size_;
  int planes_;  // Runs of `tokens_` rows in an entry of the batch.
  int width_;
  GuardedMatrix matrix_;
};

}  // namespace freenorm
