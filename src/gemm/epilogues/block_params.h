// The parameters of the epilogue that ends a transformer's block.
#pragma once

#include "gemm/dropout_bits.h"
#include "gemm/epilogue_ops/residual_stream_params.h"
#include "gemm/epilogue_ops/row_statistics_params.h"
#include "gemm/gemm_params.h"
#include "norm/branch_params.h"
#include "norm/mailbox.h"

namespace freenorm::detail {

struct BlockParams {
  // The streams follow each tile's operands through the pipeline, in this order.
  static constexpr int kBranchRows = 0;  // Has only a sum, in the operands' dtype.
  static constexpr int kSum = 1;
  static constexpr int kFp32Output = 2;  // Its residual is the post_residual.
  static constexpr int kStreams = 3;

  // A box of `output` or of `normalized` is one panel.
  CUtensorMap output;
  CUtensorMap normalized;
  ResidualStreamParams streams[kStreams];

  ConstVector bias;  // Has size zero when absent.
  BranchParams branch;
  DropoutBits dropout_bits;  // Filled if the branch has dropout.
  SampleAffineParams affine;
  SampleRows samples;
  ExchangeParams exchange;
  RowStatisticsParams branch_statistics;
  RowStatisticsParams statistics;
  float eps;
  bool has_norm;  // If not, the stream's sum is the only result.
  bool subtracts_mean;
  bool stores_output;
  bool stores_normalized;

  // There is one step to receive the rows' statistics, then one for each panel.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return 1 + tile.panels() * ((stores_output ? 1 : 0) + (stores_normalized ? 1 : 0));
  }
};

}  // namespace freenorm::detail
