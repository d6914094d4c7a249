// Memory that holds formulas in place of numbers, to follow a plan's launches without running them.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "freenorm/attention.h"

namespace freenorm::detail {

// Where a view puts each head of each token. Views that agree on this hold the same tensor.
struct Placement {
  const void* data;
  DType dtype;
  std::vector<std::int64_t> heads = {};

  bool operator==(const Placement&) const = default;
};

class SymbolicMemory {
 public:
  SymbolicMemory(std::span<const std::byte> workspace, std::int64_t head_size)
      : workspace_(workspace), head_size_(head_size) {}

  // For a tensor of the caller's.
  void declare(const ConstHeads& view, const std::string& formula) {
    tensors_[view.data] = {placement_of(view), formula, true};
  }

  // For a part of the workspace, which no other may overlap.
  void claim(const void* data, std::size_t bytes) {
    if (bytes == 0) {
      return;
    }
    const std::ptrdiff_t begin = static_cast<const std::byte*>(data) - workspace_.data();
    const auto end = begin + static_cast<std::ptrdiff_t>(bytes);
    EXPECT_TRUE(0 <= begin && end <= std::ssize(workspace_));
    EXPECT_EQ(begin % Workspace::kAlignment, 0);
    for (const auto& [other_begin, other_end] : claims_) {
      EXPECT_TRUE(end <= other_begin || other_end <= begin);
    }
    claims_.emplace(begin, end);
  }

  // A tensor that is not yet known is a temporary.
  template <class View>
  void write(const View& view, const std::string& formula) {
    const Placement placement = placement_of(view);
    const auto [place, is_new] = tensors_.try_emplace(view.data, Tensor{placement});
    Tensor& tensor = place->second;
    if (is_new) {
      claim(view.data, (placement.heads.back() + head_size_) * size_of(view.dtype));
    }
    EXPECT_TRUE(tensor.placement == placement) << formula << " is written in another layout";
    EXPECT_TRUE(is_new || tensor.was_read) << tensor.formula << " is lost";
    tensor = {placement, formula, false};
  }

  template <class View>
  std::string read(const View& view) {
    const auto found = tensors_.find(view.data);
    if (found == tensors_.end()) {
      return "garbage";
    }
    Tensor& tensor = found->second;
    EXPECT_TRUE(tensor.placement == placement_of(view))
        << tensor.formula << " is read in another layout";
    tensor.was_read = true;
    return tensor.formula;
  }

  void expect_no_waste() const {
    for (const auto& [data, tensor] : tensors_) {
      EXPECT_TRUE(tensor.was_read) << tensor.formula << " is never read";
    }
  }

 private:
  struct Tensor {
    Placement placement;
    std::string formula = {};
    bool was_read = false;
  };

  static Placement placement_of(const ConstHeads& view) {
    Placement placement{view.data, view.dtype};
    for (std::int64_t token = 0; token < view.batch * view.tokens; ++token) {
      for (std::int64_t head = 0; head < view.heads; ++head) {
        placement.heads.push_back(token / view.tokens * view.batch_stride +
                                  token % view.tokens * view.token_stride +
                                  head * view.head_stride);
      }
    }
    return placement;
  }

  [[nodiscard]] Placement placement_of(const ConstMatrix& view) const {
    return placement_of(ConstHeads{view.data, view.dtype, 1, view.rows, view.columns / head_size_,
                                   head_size_, head_size_, view.row_stride});
  }

  std::span<const std::byte> workspace_;
  std::int64_t head_size_;
  std::map<const void*, Tensor> tensors_;
  std::map<std::ptrdiff_t, std::ptrdiff_t> claims_;
};

}  // namespace freenorm::detail
