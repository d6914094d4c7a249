// A HeadTransform with random operands on the GPU, and their copies on the host.
#pragma once

#include <optional>
#include <ostream>

#include "../support/gpu_checks.h"
#include "exact_rope.h"
#include "freenorm/freenorm.h"

namespace freenorm {

enum class Picks : std::uint8_t { kRepeating, kEachRow, kInt32, kInt64Repeating };

struct HeadSetting {
  int head_size = 128;
  int rotary_size = head_size;
  std::optional<NormKind> norm = NormKind::kRms;
  bool is_interleaved = false;
  bool has_biases = false;  // Those of the linears and of the norm, whose gain is zero-centred too.
  bool is_joined = false;
  Picks picks = Picks::kRepeating;
  DType dtype = DType::kBFloat16;
  DType table_dtype = DType::kFloat32;  // That of the affines too.
  // With odd counts, a tile has heads of several kinds, or overhangs its linear.
  std::array<int, 3> heads = {3, 2, 1};
  int batch = 3;
  int tokens = 80;
  int margin = 8;

  [[nodiscard]] int rows() const { return batch * tokens; }
  [[nodiscard]] int transformed_heads() const { return heads[0] + heads[1]; }
  [[nodiscard]] int all_heads() const { return transformed_heads() + heads[2]; }
  [[nodiscard]] int kind_of(int head) const {
    return head < heads[0] ? 0 : head < transformed_heads() ? 1 : 2;
  }

  // One head of a row that has them all.
  [[nodiscard]] Row head_of(const Row& row, int head) const {
    const auto first = row.begin() + std::ptrdiff_t{head} * head_size;
    return {first, first + head_size};
  }

  friend std::ostream& operator<<(std::ostream& stream, const HeadSetting& s) {
    return stream << "heads of " << s.head_size << ", rotating " << s.rotary_size << ", norm "
                  << (s.norm ? static_cast<int>(*s.norm) : -1) << ", interleaved "
                  << s.is_interleaved << ", biases " << s.has_biases << ", joined " << s.is_joined
                  << ", picks " << static_cast<int>(s.picks) << ", dtypes "
                  << static_cast<int>(s.dtype) << static_cast<int>(s.table_dtype) << ", counts "
                  << s.heads[0] << s.heads[1] << s.heads[2] << ", rows " << s.batch << " x "
                  << s.tokens;
  }
};

// Varies all but the sizes of a head.
inline HeadSetting random_setting(int head_size, int rotary_size, std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const int norm = below(rotary_size > 0 ? 3 : 2);
  return {.head_size = head_size,
          .rotary_size = rotary_size,
          .norm = norm < 2 ? std::optional(static_cast<NormKind>(norm)) : std::nullopt,
          .is_interleaved = below(3) == 0,
          .has_biases = below(2) == 0,
          .is_joined = below(2) == 0,
          .picks = static_cast<Picks>(below(4)),
          .dtype = static_cast<DType>(below(2)),
          .table_dtype = static_cast<DType>(below(3)),
          .heads = {1 + below(3), below(3), below(2)},
          .tokens = below(2) == 0 ? 80 : 67};
}

class GuardedTransform {
 public:
  GuardedTransform(const HeadSetting& setting, std::mt19937& random)
      : setting_(setting),
        cos_(table_rows(), setting.rotary_size / 2, setting.margin, setting.table_dtype),
        sin_(table_rows(), setting.rotary_size / 2, setting.margin, setting.table_dtype),
        affines_(4, setting.head_size, setting.margin, setting.table_dtype),
        positions_(setting.picks == Picks::kInt32 ? setting.rows() : setting.tokens),
        device_positions_(poisoned(positions_.size() * sizeof(std::int64_t))) {
    cos_.randomize(0.7F, random);
    sin_.randomize(0.7F, random);
    affines_.randomize(0.7F, random);
    std::ranges::generate(positions_, [&] { return random() % table_rows(); });
    upload_positions();
  }

  void set_position(int row, std::int64_t position) {
    positions_.at(row) = position;
    upload_positions();
  }

  [[nodiscard]] HeadTransform view() const {
    HeadTransform heads{setting_.head_size, setting_.heads[0], setting_.heads[1]};
    if (setting_.norm) {
      heads.norm = {.kind = *setting_.norm,
                    .query = affine(0),
                    .key = affine(1),
                    .zero_centered = setting_.has_biases};
    }
    if (setting_.rotary_size > 0) {
      heads.rope = {
          .cos = cos_.view(), .sin = sin_.view(), .is_interleaved = setting_.is_interleaved};
      if (has_positions()) {
        heads.rope->positions = {
            device_positions_.get(),
            setting_.picks == Picks::kInt32 ? IndexType::kInt32 : IndexType::kInt64,
            std::ssize(positions_)};
      }
    }
    return heads;
  }

  [[nodiscard]] Row gain(int kind) const {
    return standardized(affines_.row(kind), setting_.has_biases ? -1 : 0, 1);
  }
  [[nodiscard]] Row bias(int kind) const {
    return setting_.has_biases ? affines_.row(2 + kind) : Row(setting_.head_size);
  }

  // A position outside the tables gives NaN.
  [[nodiscard]] ExactAngles angles(int row) const {
    const std::int64_t position =
        has_positions() ? positions_[row % positions_.size()] : row % table_rows();
    if (position < 0 || position >= table_rows()) {
      const Row nans(setting_.rotary_size / 2, NAN);
      return {nans, nans, setting_.is_interleaved};
    }
    const auto index = static_cast<int>(position);
    return {cos_.row(index), sin_.row(index), setting_.is_interleaved};
  }

  [[nodiscard]] int table_rows() const {
    return has_positions()                     ? 29
           : setting_.picks == Picks::kEachRow ? setting_.rows()
                                               : setting_.tokens;
  }

 private:
  [[nodiscard]] bool has_positions() const { return setting_.picks >= Picks::kInt32; }

  [[nodiscard]] HeadAffine affine(int kind) const {
    const Matrix all = affines_.view();
    const auto row = [&](int index) {
      return ConstVector{
          static_cast<std::byte*>(all.data) + index * all.row_stride * size_of(all.dtype),
          all.dtype, all.columns};
    };
    return {row(kind), setting_.has_biases ? std::optional(row(2 + kind)) : std::nullopt};
  }

  void upload_positions() const {
    const auto upload = [&](const auto& values) {
      EXPECT_EQ(cudaMemcpy(device_positions_.get(), values.data(), values.size() * sizeof values[0],
                           cudaMemcpyDefault),
                cudaSuccess);
    };
    setting_.picks == Picks::kInt32
        ? upload(std::vector<std::int32_t>(positions_.begin(), positions_.end()))
        : upload(positions_);
  }

  HeadSetting setting_;
  GuardedMatrix cos_;
  GuardedMatrix sin_;
  GuardedMatrix affines_;  // The rows are the two weights, and then the two biases.
  std::vector<std::int64_t> positions_;
  DeviceMemory device_positions_;
};

// The columns of a matrix from `first` on.
inline Matrix some_columns(Matrix matrix, std::int64_t first, std::int64_t count) {
  matrix.data = static_cast<std::byte*>(matrix.data) + first * size_of(matrix.dtype);
  matrix.columns = count;
  return matrix;
}

}  // namespace freenorm
