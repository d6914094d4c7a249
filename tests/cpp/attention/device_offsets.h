// The offsets of varlen sequences on the GPU.
#pragma once

#include <optional>
#include <vector>

#include "../support/on_gpu.h"
#include "freenorm/attention.h"

namespace freenorm {

// No values stand for dense sequences.
class DeviceOffsets {
 public:
  DeviceOffsets(const std::vector<int>& values, IndexType type)
      : memory_(poisoned((values.size() + 1) * sizeof(std::int64_t))),
        view_{memory_.get(), type, std::ssize(values)} {
    assign(values);
  }

  // There must be as many values as before.
  void assign(const std::vector<int>& values) {
    view_.type == IndexType::kInt32 ? upload<std::int32_t>(values) : upload<std::int64_t>(values);
  }

  [[nodiscard]] std::optional<Offsets> view() const {
    return view_.size > 0 ? std::optional(view_) : std::nullopt;
  }

 private:
  template <class Index>
  void upload(const std::vector<int>& values) {
    const std::vector<Index> stored(values.begin(), values.end());
    if (!stored.empty()) {
      EXPECT_EQ(cudaMemcpy(memory_.get(), stored.data(), stored.size() * sizeof(Index),
                           cudaMemcpyDefault),
                cudaSuccess);
    }
  }

  DeviceMemory memory_;
  Offsets view_;
};

}  // namespace freenorm
