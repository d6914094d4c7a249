target_sources(freenorm_hopper PRIVATE
  long_keys/backward.cu
  long_keys/forward.cu
  long_keys/head_passes.cu
  long_keys/reduce_mask.cu
  short_keys/backward.cu
  short_keys/finish_key_gradients.cu
  short_keys/forward.cu
  wide_stream/passes.cu)
