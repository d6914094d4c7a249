target_sources(freenorm_hopper PRIVATE fold/fold.cu)
target_sources(freenorm PRIVATE
  block/block_backward.cu
  block/block_norm.cu
  column_sums.cu
  block/dropout_factors.cu
  fold/fold_backward.cu
  block/sample_sums.cu
  streaming_backward.cu
  streaming_norm.cu
  unfused_activation_backward.cu
  unfused_epilogue.cu)
