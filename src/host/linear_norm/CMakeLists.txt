target_sources(freenorm_planner PRIVATE cost.cpp planner.cpp problem.cpp validate.cpp)
target_sources(freenorm PRIVATE backward.cpp forward.cpp fused.cpp)
