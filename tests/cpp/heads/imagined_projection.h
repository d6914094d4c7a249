// A valid call of norm_linear with heads, and one of heads_backward, in memory that is never read.
#pragma once

#include <functional>
#include <vector>

#include "freenorm/norm_linear.h"

namespace freenorm::detail {

struct ProjectionShape {
  std::int64_t rows = 4096;
  std::int64_t k = 1024;
  std::int64_t head_size = 128;
  std::int64_t rotary_size = head_size;
  std::int64_t period = rows;
  bool is_joined = false;
};

// Gives the memory for a matrix.
using Allocate = std::function<void*(std::int64_t bytes)>;

// There are 16 query heads, and 8 each of keys and of values.
class ImaginedProjection : public NormLinearArguments {
 public:
  ImaginedProjection(const ProjectionShape& shape, Allocate allocate)
      : allocate_(std::move(allocate)) {
    const std::int64_t size = shape.head_size;
    x = matrix(shape.rows, shape.k);
    for (const int count : shape.is_joined ? std::vector{32} : std::vector{16, 8, 8}) {
      layers.push_back(
          {.weight = matrix(count * size, shape.k), .output = matrix(shape.rows, count * size)});
    }
    linears = layers;
    const auto table = [&] { return matrix(shape.period, shape.rotary_size / 2, DType::kFloat32); };
    heads = {size, 16, 8, HeadNorm{.query = {vector(size)}, .key = {vector(size)}},
             Rope{table(), table()}};
    head_saves = {matrix(shape.rows, 24 * size), matrix(shape.rows, 24, DType::kFloat32)};
  }

  ImaginedProjection(const ImaginedProjection&) = delete;
  ImaginedProjection& operator=(const ImaginedProjection&) = delete;

  [[nodiscard]] HeadsBackwardArguments backward() const {
    const std::int64_t size = heads->head_size;
    const auto gradient = [&](std::int64_t count) {
      return HeadGradient{
          {matrix(x.rows, count * size).data, DType::kBFloat16, 1, x.rows, count, size},
          matrix(x.rows, count * size)};
    };
    return {.heads = *heads,
            .saves = ConstHeadSaves{head_saves->normalized, head_saves->rstd},
            .query = gradient(16),
            .key = gradient(8),
            .value = gradient(8),
            .grad_query_affine = {vector(size)},
            .grad_key_affine = {vector(size)},
            .grad_bias = vector(32 * size)};
  }

  std::vector<Linear> layers;

 private:
  [[nodiscard]] Matrix matrix(std::int64_t rows, std::int64_t columns,
                              DType dtype = DType::kBFloat16) const {
    return {allocate_(rows * columns * size_of(dtype)), dtype, rows, columns};
  }

  [[nodiscard]] Vector vector(std::int64_t size) const {
    return {matrix(1, size).data, DType::kBFloat16, size};
  }

  Allocate allocate_;
};

}  // namespace freenorm::detail
