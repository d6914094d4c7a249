target_sources(freenorm_hopper PRIVATE decode.cu)
