target_sources(freenorm_planner PRIVATE planner.cpp validate.cpp)
target_sources(freenorm PRIVATE backward.cpp projection.cpp)
