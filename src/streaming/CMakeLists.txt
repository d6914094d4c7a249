target_sources(freenorm_hopper PRIVATE fold.cu)
target_sources(freenorm PRIVATE
  block_backward.cu
  block_norm.cu
  column_sums.cu
  dropout_factors.cu
  fold_backward.cu
  sample_sums.cu
  streaming_backward.cu
  streaming_norm.cu
  unfused_activation_backward.cu
  unfused_epilogue.cu)
