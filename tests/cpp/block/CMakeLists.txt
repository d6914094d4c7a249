target_sources(host_tests PRIVATE
  block_backward_planner_test.cpp
  planner_test.cpp
  validate_normalize_block_test.cpp)

if(FREENORM_HAS_CUDA)
  target_sources(gpu_tests PRIVATE gpu_test.cpp)
endif()
