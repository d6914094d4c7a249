target_sources(freenorm_planner PRIVATE cublas.cpp decode.cpp gemm.cpp)
