target_sources(host_tests PRIVATE arguments_test.cpp slice_layout_test.cpp tile_order_test.cpp)

if(FREENORM_HAS_CUDA)
  target_sources(gpu_tests PRIVATE gpu_backward_test.cpp gpu_forward_test.cpp)
  target_sources(simulated_tests PRIVATE simulated_test.cpp)
endif()
