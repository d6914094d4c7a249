target_sources(freenorm_planner PRIVATE validate.cpp)
target_sources(freenorm PRIVATE forward.cpp)
