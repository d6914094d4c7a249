target_sources(freenorm PRIVATE context.cpp kernel_limits.cpp)
