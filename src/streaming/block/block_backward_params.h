// The arguments of a block's streaming backward pass, and how it lays out shared memory.
#pragma once

#include <array>

#include "device/dropout.h"
#include "streaming/block/row_strips.h"
#include "streaming/row_backward.h"

namespace freenorm::detail {

// A thread keeps six sums for each of its columns. A larger CTA would have too few registers.
inline constexpr int kBlockThreads = 384;

// The shared memory that the kernel has besides the slots of its inputs.
inline constexpr int kBlockStaticBytes = 8 * 1024;

// The matrices that wait in shared memory. A thread needs the early ones before the norm's sums,
// and the rest after them. A gain, a bias or a scale has a row for each sample, with a row stride
// of zero if one row serves them all.
struct BlockInput {
  enum Index : std::uint8_t {
    kGradOutput,
    kGradOutputCopy,
    kX,
    kWeight,
    kGradSum,
    kBranchRows,
    kScale,
    kBranchWeight,
    kBranchBias,
    kCount,
  };
  static constexpr Index kFirstLate = kGradSum;

  static constexpr bool is_per_sample(int index) { return index == kWeight || index >= kScale; }

  ConstMatrix matrix = {};  // Has no columns if it is absent.
  int offset = 0;           // The bytes before its slots, in a warp's share of a stage.

  [[nodiscard]] FREENORM_HOST_DEVICE bool is_present() const {
    return static_cast<int>(matrix.columns) > 0;
  }
};

// The gradient of a parameter, which is a sum over the rows of each sample, or of the whole call.
struct ParameterSums {
  enum Index : std::uint8_t {
    kNormWeight,
    kNormBias,
    kScale,
    kBranchWeight,
    kBranchBias,
    kBias,
    kCount,
  };

  enum class Kind : std::uint8_t {
    kUnwanted,
    kColumns,  // `parts` are those of ColumnSums.
    kNumber,   // Has the same `parts`, but its one total sums all the columns too.
    kSamples,  // `parts` has the slots of RowStrips. Totals of one column sum all the columns.
  };

  // Only the sums before this one may be of Kind::kSamples.
  static constexpr int kMostPerSample = kBranchWeight;

  Kind kind = Kind::kUnwanted;
  Matrix totals = {};
  float* parts = nullptr;

  [[nodiscard]] FREENORM_HOST_DEVICE bool wanted() const { return kind != Kind::kUnwanted; }
};

// The floats from one slot of RowStrips to the next.
FREENORM_HOST_DEVICE constexpr int slot_columns(int columns) { return round_up(columns, 8); }

// One of the two norms.
struct BlockNorm {
  bool is_present = false;
  bool needs_grad_input = false;
  float gain_offset = 0;  // If the norm has a weight, the gain is that plus gain_offset.
  const float* mean = nullptr;
  const float* rstd = nullptr;
  // Its saved rows are already normalized if, and only if, it corrects their rounding.
  RowBackwardParams backward = {};
};

// The members mean what they do in NormalizeBackwardArguments. An output that is absent has null
// data.
struct BlockBackwardParams {
  std::array<BlockInput, BlockInput::kCount> inputs = {};
  BlockNorm norm = {};
  BlockNorm branch_norm = {};
  DropoutParams dropout = {};
  ConstMatrix sample_factors = {};  // A scale of one column, in place of BlockInput::kScale.
  Matrix grad_input = {};
  Matrix grad_input_copy = {};
  Matrix grad_term = {};
  std::array<ParameterSums, ParameterSums::kCount> sums = {};

  RowStrips strips = {};
  int stages = 1;            // A stage holds one row of each input, for each row group.
  int warp_stage_bytes = 0;  // A warp's share of one stage.
  int shared_bytes = 0;      // The most shared memory that a CTA can have.
  void* queues = nullptr;    // The memory of StreamingGrid::queues().

  // Has the shape of the call.
  [[nodiscard]] FREENORM_HOST_DEVICE const ConstMatrix& grad_output() const {
    return inputs[BlockInput::kGradOutput].matrix;
  }

  // The pass that only measures one of the norms. It writes nothing else, and reads nothing that
  // comes after that norm.
  [[nodiscard]] BlockBackwardParams measuring(BlockNorm BlockBackwardParams::* which) const {
    BlockBackwardParams pass = *this;
    (pass.*which).backward.pass = RowPass::kMeasure;
    pass.grad_input = pass.grad_input_copy = pass.grad_term = {};
    pass.sums = {};
    if (which == &BlockBackwardParams::norm) {
      std::fill(pass.inputs.begin() + BlockInput::kFirstLate, pass.inputs.end(), BlockInput{});
      pass.branch_norm = {};
      pass.dropout = {};
    }
    return pass;
  }
};

}  // namespace freenorm::detail
