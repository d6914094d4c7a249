target_sources(freenorm_planner PRIVATE
  planning/long_backward_plan.cpp
  planning/planner.cpp
  planning/portable_config.cpp
  planning/portable_planner.cpp
  planning/requirements.cpp
  planning/split_planner.cpp
  validate.cpp)
target_sources(freenorm PRIVATE
  backward.cpp forward.cpp launch.cpp long_backward.cpp mask.cpp norms_apart.cpp portable.cpp
  split_results.cpp wide_stream.cpp)
