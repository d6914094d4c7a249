target_sources(freenorm_hopper PRIVATE gather_angles.cu)
target_sources(freenorm PRIVATE heads_backward.cu streaming_heads.cu)
