// How a workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "device/portable.h"
#include "freenorm/views.h"
#include "scheduler/work_queues.h"

namespace freenorm::detail {

// Rounds up the size of a part, so that the part after it is aligned.
constexpr std::size_t padded(std::int64_t bytes) {
  return round_up<std::int64_t>(bytes, Workspace::kAlignment);
}

// Hands out consecutive parts. Each layout is one function that uses an allocator. The launch calls
// it with the workspace. The planner calls it with null, gets null parts, and reads only `used()`.
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(void* workspace) : data_(static_cast<std::byte*>(workspace)) {}

  template <class Element = void>
  Element* allocate(std::size_t bytes) {
    const std::size_t offset = std::exchange(used_, used_ + bytes);
    return reinterpret_cast<Element*>(data_ == nullptr ? data_ : data_ + offset);
  }

  // Room for the fp32 partial sums of a result. A result that is not wanted takes nothing.
  template <class View>
  float* allocate_for(const std::optional<View>& result, std::size_t bytes) {
    return result ? allocate<float>(bytes) : nullptr;
  }

  void* allocate_for(const WorkQueues& queues) {
    return allocate(padded(static_cast<std::int64_t>(queues.bytes())));
  }

  Workspace allocate_workspace(std::size_t bytes) { return {allocate(bytes), bytes}; }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* data_;
  std::size_t used_ = 0;
};

}  // namespace freenorm::detail
