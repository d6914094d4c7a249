target_sources(freenorm PRIVATE kernel_limits.cpp)
