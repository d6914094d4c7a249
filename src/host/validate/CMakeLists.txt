target_sources(freenorm_planner PRIVATE checker.cpp)
