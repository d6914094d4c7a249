# Replays timings through the planner, for fit.py and for the tests.
add_library(freenorm_replay OBJECT replay.cpp timed_call.cpp)
target_include_directories(freenorm_replay PUBLIC .)
target_link_libraries(freenorm_replay PUBLIC freenorm_planner)

add_library(freenorm_costs MODULE library.cpp)
target_link_libraries(freenorm_costs PRIVATE freenorm_replay freenorm_planner)
