target_sources(freenorm_planner PRIVATE branch.cpp checker.cpp)
