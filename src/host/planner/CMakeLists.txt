target_sources(freenorm_planner PRIVATE describe.cpp planning.cpp)
