// Makes the tensors of a seeded random call on a GPU, and keeps what each output should hold.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <sstream>
#include <string>
#include <utility>

#include "../norm/exact_block.h"
#include "gpu_checks.h"

namespace freenorm {

// A tensor that a call may lack. One with a row for each sample is indexed by the call's rows too.
class Operand {
 public:
  struct Storage {
    std::string name;
    GuardedMatrix matrix;
    int rows_each;                   // The call's rows for each of its own.
    std::vector<Expected> expected;  // Empty for an input.
  };

  Operand() = default;
  explicit Operand(Storage* storage) : storage_(storage) {}

  explicit operator bool() const { return storage_ != nullptr; }
  GuardedMatrix* operator->() const { return &storage_->matrix; }

  [[nodiscard]] std::optional<Matrix> view() const {
    return *this ? std::optional(storage_->matrix.view()) : std::nullopt;
  }
  [[nodiscard]] std::optional<Vector> vector() const {
    return *this ? std::optional(storage_->matrix.vector()) : std::nullopt;
  }

  // The values for one of the call's rows, plus `offset`. A single column is repeated.
  [[nodiscard]] Row for_row(int row, int columns, double offset = 0) const {
    Row values = standardized(storage_->matrix.row(row / storage_->rows_each), -offset, 1);
    values.resize(columns, values.front());
    return values;
  }

  // Adds a term to what an output should hold. One with a single column takes every column's.
  void expect(int row, int column, Expected term) const {
    if (*this) {
      const std::int64_t columns = storage_->matrix.view().columns;
      storage_->expected[row / storage_->rows_each * columns + column % columns] += term;
    }
  }

  void expect(int row, const BoundedRow& terms) const {
    for (int column = 0; *this && column < std::ssize(terms.values); ++column) {
      expect(row, column, terms.at(column));
    }
  }

 private:
  Storage* storage_ = nullptr;
};

class RandomOperands {
 public:
  // If `misaligns` is set, about one tensor in eight starts at an odd element.
  RandomOperands(int call_rows, bool misaligns, unsigned seed)
      : call_rows_(call_rows), misaligns_(misaligns), random_(seed) {}

  bool chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  std::mt19937& random() { return random_; }

  Operand input(const char* name, int rows, int columns, float mean = 0) {
    const Operand operand(&add(name, rows, columns, any_dtype(true)));
    operand->fill(
        [&](int, int) { return mean + std::uniform_real_distribution(-2.F, 2.F)(random_); });
    return operand;
  }

  // A sum over very many rows could overflow fp16.
  Operand output(const char* name, int rows, int columns, std::optional<DType> dtype = {}) {
    const bool allows_fp16 = rows == call_rows_ || call_rows_ < 500;
    Operand::Storage& storage = add(name, rows, columns, dtype.value_or(any_dtype(allows_fp16)));
    storage.expected.resize(static_cast<std::size_t>(rows) * columns);
    unchecked_.push_back(&storage);
    return Operand(&storage);
  }

  // Checks the outputs that have been made since the last check, which downloads them.
  void check_outputs() {
    SCOPED_TRACE(description_.str());
    for (Operand::Storage* each : std::exchange(unchecked_, {})) {
      const std::int64_t columns = each->matrix.view().columns;
      expect_matrix(each->name.c_str(), each->matrix,
                    [&](int row, int column) { return each->expected[row * columns + column]; });
    }
  }

  // What is written here is printed with any failure, beside the tensors.
  std::ostream& description() { return description_; }

 private:
  DType any_dtype(bool allows_fp16) {
    return chance(0.5)                  ? DType::kFloat32
           : chance(0.4) && allows_fp16 ? DType::kFloat16
                                        : DType::kBFloat16;
  }

  Operand::Storage& add(const char* name, int rows, int columns, DType dtype) {
    const int margin = misaligns_ && chance(0.125) ? 1 : 8;
    constexpr std::array kNames{"bf16", "fp16", "fp32"};
    description_ << "\n  " << name << ": " << rows << " x " << columns << ", "
                 << kNames.at(static_cast<int>(dtype)) << (margin == 1 ? ", misaligned" : "");
    return storage_.emplace_back(Operand::Storage{
        name, {rows, columns, margin, dtype}, std::max(call_rows_ / std::max(rows, 1), 1), {}});
  }

  int call_rows_;
  bool misaligns_;
  std::mt19937 random_;
  std::deque<Operand::Storage> storage_;
  std::vector<Operand::Storage*> unchecked_;
  std::ostringstream description_;
};

}  // namespace freenorm
