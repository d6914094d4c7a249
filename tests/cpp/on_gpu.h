// What the tests on a GPU share: poisoned memory, guard bands, and a fixture that skips without
// one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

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

// A bf16 matrix with a margin of NaNs on every side, and its copy on the host.
class GuardedMatrix {
 public:
  GuardedMatrix(int rows, int columns, int margin = 8)
      : rows_(rows),
        columns_(columns),
        margin_(margin),
        host_(index(rows + margin, 0)),
        device_(poisoned(bytes())) {
    download();
  }

  void randomize(float deviation, std::mt19937& random, float mean = 0) {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        host_[index(row, column)] = std::normal_distribution(mean, deviation)(random);
      }
    }
    EXPECT_EQ(cudaMemcpy(device_.get(), host_.data(), bytes(), cudaMemcpyDefault), cudaSuccess);
  }

  void download() {
    EXPECT_EQ(cudaMemcpy(host_.data(), device_.get(), bytes(), cudaMemcpyDefault), cudaSuccess);
  }

  [[nodiscard]] Matrix view() const {
    return {static_cast<__nv_bfloat16*>(device_.get()) + index(0, 0), DType::kBFloat16, rows_,
            columns_, columns_ + 2 * margin_};
  }

  double operator()(int row, int column) const {
    return static_cast<float>(host_[index(row, column)]);
  }

  [[nodiscard]] int elements_written() const {
    int count = 0;
    for (const __nv_bfloat16_raw element : host_) {
      count += element.x != 0xFFFF ? 1 : 0;
    }
    return count;
  }

  [[nodiscard]] bool margin_is_untouched() const {
    int inside = 0;
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        inside += __nv_bfloat16_raw(host_[index(row, column)]).x != 0xFFFF ? 1 : 0;
      }
    }
    return inside == elements_written();
  }

 private:
  [[nodiscard]] std::size_t index(int row, int column) const {
    return static_cast<std::size_t>(row + margin_) * (columns_ + 2 * margin_) + column + margin_;
  }
  [[nodiscard]] std::size_t bytes() const { return host_.size() * sizeof(__nv_bfloat16); }

  int rows_;
  int columns_;
  int margin_;
  std::vector<__nv_bfloat16> host_;
  DeviceMemory device_;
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
