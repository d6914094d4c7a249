// What the tests on a GPU share: poisoned memory, guard bands, and a fixture that skips without
// one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "freenorm/views.h"

namespace freenorm {

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

// All ones: a NaN in every dtype.
inline DeviceMemory poisoned(std::size_t bytes) {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, bytes), cudaSuccess);
  EXPECT_EQ(cudaMemset(data, 0xFF, bytes), cudaSuccess);
  return {data, cudaFree};
}

// A matrix with a margin of NaNs on every side, and its copy on the host. With a margin of 8, rows
// of a multiple of 8 elements are aligned.
class GuardedMatrix {
 public:
  GuardedMatrix(int rows, int columns, int margin = 8, DType dtype = DType::kBFloat16)
      : rows_(rows),
        columns_(columns),
        margin_(margin),
        dtype_(dtype),
        host_(offset(rows + margin, -margin), kPoison),
        device_(poisoned(host_.size())) {}

  template <class ValueAt>
  void fill(ValueAt value_at) {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        with_element([&]<class Element>(Element) {
          const auto element = static_cast<Element>(static_cast<float>(value_at(row, column)));
          std::memcpy(&host_[offset(row, column)], &element, sizeof element);
        });
      }
    }
    EXPECT_EQ(cudaMemcpy(device_.get(), host_.data(), host_.size(), cudaMemcpyDefault),
              cudaSuccess);
  }

  void randomize(float deviation, std::mt19937& random, float mean = 0) {
    fill([&](int, int) { return std::normal_distribution(mean, deviation)(random); });
  }

  // On the device only.
  void poison() { EXPECT_EQ(cudaMemset(device_.get(), 0xFF, host_.size()), cudaSuccess); }

  void download() {
    EXPECT_EQ(cudaMemcpy(host_.data(), device_.get(), host_.size(), cudaMemcpyDefault),
              cudaSuccess);
  }

  [[nodiscard]] Matrix view() const {
    return {static_cast<std::byte*>(device_.get()) + offset(0, 0), dtype_, rows_, columns_,
            columns_ + 2 * margin_};
  }

  // The first row.
  [[nodiscard]] Vector vector() const { return {view().data, dtype_, columns_}; }

  double operator()(int row, int column) const {
    float value = 0;
    with_element([&](auto element) {
      std::memcpy(static_cast<void*>(&element), &host_[offset(row, column)], sizeof element);
      value = static_cast<float>(element);
    });
    return value;
  }

  [[nodiscard]] std::vector<double> row(int index) const {
    std::vector<double> values(columns_);
    for (int column = 0; column < columns_; ++column) {
      values[column] = (*this)(index, column);
    }
    return values;
  }

  [[nodiscard]] std::vector<std::vector<double>> rows() const {
    std::vector<std::vector<double>> values(rows_);
    for (int index = 0; index < rows_; ++index) {
      values[index] = row(index);
    }
    return values;
  }

  // With the margin.
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return host_; }

  [[nodiscard]] int elements_written() const { return written_between(0, host_.size()); }

  [[nodiscard]] bool margin_is_untouched() const {
    int inside = 0;
    for (int row = 0; row < rows_; ++row) {
      inside += written_between(offset(row, 0), offset(row, columns_));
    }
    return inside == elements_written();
  }

 private:
  static constexpr std::byte kPoison{0xFF};

  template <class Function>
  void with_element(Function function) const {
    if (dtype_ == DType::kBFloat16) {
      function(__nv_bfloat16{});
    } else if (dtype_ == DType::kFloat16) {
      function(__half{});
    } else {
      function(0.0F);
    }
  }

  // In bytes.
  [[nodiscard]] std::size_t offset(int row, int column) const {
    const auto whole_rows = static_cast<std::size_t>(row + margin_) * (columns_ + 2 * margin_);
    return (whole_rows + (column + margin_)) * size_of(dtype_);
  }

  [[nodiscard]] int written_between(std::size_t first, std::size_t end) const {
    const int size = size_of(dtype_);
    int count = 0;
    for (std::size_t at = first; at < end; at += size) {
      count += std::count(&host_[at], &host_[at] + size, kPoison) < size ? 1 : 0;
    }
    return count;
  }

  int rows_;
  int columns_;
  int margin_;
  DType dtype_;
  std::vector<std::byte> host_;
  DeviceMemory device_;
};

// Makes matrices of one shape, and the vectors that go with them.
struct Extents {
  int rows;
  int columns;
  int margin = 8;

  [[nodiscard]] GuardedMatrix matrix(DType dtype) const { return {rows, columns, margin, dtype}; }
  [[nodiscard]] GuardedMatrix per_column(DType dtype) const { return {1, columns, margin, dtype}; }
  [[nodiscard]] GuardedMatrix per_row(DType dtype) const { return {1, rows, margin, dtype}; }
};

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (cudaDeviceGetAttribute(&major_, cudaDevAttrComputeCapabilityMajor, 0) != cudaSuccess ||
        major_ < 8) {
      GTEST_SKIP() << "needs an Ampere GPU or a later one";
    }
  }

  int major_ = 0;
  std::mt19937 random_{0};
};

}  // namespace freenorm
