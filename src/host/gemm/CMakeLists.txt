target_sources(freenorm_planner PRIVATE requirements.cpp)
target_sources(freenorm PRIVATE launch.cpp)
