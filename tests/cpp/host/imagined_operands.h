// Views of memory that is never read, and what validation says about them.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "freenorm/views.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {

alignas(Workspace::kAlignment) inline std::array<std::byte, 32> memory;

inline Matrix matrix(std::int64_t rows, std::int64_t columns, DType dtype = DType::kBFloat16) {
  return {memory.data(), dtype, rows, columns};
}

inline Vector vector(std::int64_t size, DType dtype = DType::kBFloat16) {
  return {memory.data(), dtype, size};
}

inline Vector misaligned_vector(std::int64_t size) { return {&memory[2], DType::kBFloat16, size}; }

// Each is the start of a message, and the change to valid arguments that should bring it.
template <class Arguments>
using Mistakes = std::vector<std::pair<const char*, std::function<void(Arguments&)>>>;

// `validate_changed(change)` throws if the change makes the arguments invalid.
template <class Arguments, class Validate>
void expect_complaints(Validate validate_changed, const Mistakes<Arguments>& mistakes) {
  for (const auto& mistake : mistakes) {
    const Status status = status_of([&] { validate_changed(mistake.second); });
    EXPECT_EQ(status.code, StatusCode::kInvalidArgument) << mistake.first;
    EXPECT_TRUE(status.message.starts_with(mistake.first))
        << status.message << " does not start with " << mistake.first;
  }
}

}  // namespace freenorm::detail
