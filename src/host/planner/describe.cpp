// A plan in words.
#include "freenorm/plan.h"

namespace freenorm {
namespace {

std::string grid_of(const Plan& plan) {
  return std::to_string(plan.tile_rows) + "x" + std::to_string(plan.tile_columns) +
         (plan.is_ping_pong ? " ping-pong tiles, " : " tiles, ") + std::to_string(plan.ctas) +
         " CTAs in clusters of " + std::to_string(plan.cluster_size);
}

std::string splits_of(const Plan& plan) {
  return plan.splits > 1 ? ", each tile split " + std::to_string(plan.splits) + " ways" : "";
}

bool normalizes_tiles(Operation operation) {
  return operation == Operation::kForward || operation == Operation::kBlock ||
         operation == Operation::kLinearNormBackward;
}

const char* fusion_of(const Plan& plan) {
  switch (plan.operation) {
    case Operation::kAttention:
      return plan.has_long_keys ? "long-KV attention" : "short-KV attention";
    case Operation::kAttentionBackward:
      return plan.has_long_keys ? "long-KV attention, backward" : "short-KV attention, backward";
    case Operation::kLinearNormBackward:
      return "GEMM with a norm-backward epilogue";
    case Operation::kLinearActivationBackward:
      return "GEMM with an activation-backward epilogue";
    case Operation::kBlock:
      return "GEMM with a block's epilogue";
    default:
      return "GEMM with a post-norm epilogue";
  }
}

std::string unfused_kernels(const Plan& plan) {
  std::string gemm = plan.ctas > 0 ? "a plain GEMM: " + grid_of(plan) : "cuBLASLt";
  switch (plan.operation) {
    case Operation::kLinear:
      return gemm;
    case Operation::kLinearNormBackward:
      return gemm + ", then the streaming backward pass";
    case Operation::kLinearActivationBackward:
      return gemm + ", then the activation's backward pass";
    case Operation::kActivationBackward:
      return "the activation's backward pass";
    case Operation::kNormalizeBackward:
      return "the streaming backward pass";
    case Operation::kFoldBackward:
      return "the fold's backward pass";
    case Operation::kAttention:  // Attention is always fused, in both directions.
    case Operation::kAttentionBackward:
    case Operation::kForward:
    case Operation::kBlock:
      break;
  }
  return plan.norm_comes_first ? "the streaming norm, then " + gemm
                               : gemm + ", then the streaming norm";
}

}  // namespace

std::string Plan::kernel() const {
  const std::string grid = grid_of(*this);
  const std::string whole_rows = fusion_of(*this) + (": " + grid);
  switch (path) {
    case Path::kOneTile:
      return whole_rows +
             (normalizes_tiles(operation) ? ", one tile spans a row" : splits_of(*this));
    case Path::kCluster:
      return whole_rows + ", rows reduced through distributed shared memory";
    case Path::kGlobal:
      return whole_rows + ", rows reduced through global memory";
    case Path::kLazy:
      return (folds ? "a fold of the weights, then " : "") +
             ("GEMM with a lazy pre-norm: " + grid + ", " + std::to_string(band_width) +
              " abreast");
    case Path::kPortable:
      return (operation == Operation::kAttention ? "portable attention: "
                                                 : "portable attention, backward: ") +
             std::to_string(tile_rows) + "x" + std::to_string(tile_columns) + " tiles, " +
             std::to_string(ctas) + " CTAs" + splits_of(*this);
    case Path::kDecode:
      return "the decode kernel: " + grid + " that split K";
    default:
      return unfused_kernels(*this);
  }
}

}  // namespace freenorm
