target_sources(host_tests PRIVATE planner_test.cpp)

if(FREENORM_HAS_CUDA)
  target_sources(gpu_tests PRIVATE gpu_test.cpp)
endif()
