// The parameters of the post-norm epilogue.
#pragma once

#include "gemm/epilogue_ops/residual_stream_params.h"
#include "gemm/epilogue_ops/row_statistics_params.h"
#include "gemm/gemm_params.h"
#include "norm/mailbox.h"
#include "norm/norm_params.h"

namespace freenorm::detail {

// What follows the normalization. Each value includes the ones before it.
enum class Finish : std::uint8_t { kPlain, kGain, kGainAndBias, kWithAddend };

struct PostNormParams {
  // A box of `output`, `addend` or `normalized` is one panel.
  CUtensorMap output;
  CUtensorMap addend;
  CUtensorMap normalized;
  ResidualStreamParams stream;
  NormParams norm;
  ConstVector bias;  // Has size zero when absent.
  ExchangeParams exchange;
  RowStatisticsParams statistics;
  Finish finish;
  bool stores_normalized;

  // There is one step to receive the rows' statistics, then one for each panel.
  [[nodiscard]] int epilogue_steps(TileShape tile) const {
    return 1 + tile.panels() * (stores_normalized ? 2 : 1);
  }
};

}  // namespace freenorm::detail
