target_sources(freenorm_planner PRIVATE
  long_backward_plan.cpp planner.cpp portable_planner.cpp requirements.cpp validate.cpp)
target_sources(freenorm PRIVATE
  backward.cpp forward.cpp launch.cpp long_backward.cpp mask.cpp norms_apart.cpp portable.cpp
  wide_stream.cpp)
