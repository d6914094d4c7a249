target_sources(freenorm_planner PRIVATE cost.cpp planner.cpp problem.cpp validate.cpp)
target_sources(freenorm PRIVATE apart.cpp forward.cpp launch.cpp own_gemm.cpp)
