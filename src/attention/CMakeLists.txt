target_sources(freenorm_hopper PRIVATE
  long_keys/backward.cu
  long_keys/forward.cu
  short_keys/backward.cu
  short_keys/finish_key_gradients.cu
  short_keys/forward.cu)
freenorm_add_kernel_objects(freenorm_portable "${FREENORM_ARCHITECTURES}"
  head_passes.cu
  masks/reduce_mask.cu
  portable/decode.cu
  portable/forward.cu
  portable/key_gradients.cu
  portable/query_gradients.cu
  wide_stream/passes.cu)
