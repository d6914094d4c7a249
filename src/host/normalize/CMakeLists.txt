target_sources(freenorm_planner PRIVATE block_planner.cpp planner.cpp validate.cpp)
target_sources(freenorm PRIVATE backward.cpp forward.cpp)
