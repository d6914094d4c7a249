include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  SYSTEM
  FIND_PACKAGE_ARGS 1.11 NAMES GTest)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

add_executable(host_tests
  attention/exact_attention_backward_test.cpp
  attention/masks/block_mask_test.cpp
  attention/masks/window_mask_test.cpp
  attention/portable/planner_test.cpp
  attention/portable/step_walk_test.cpp
  attention/split_planner_test.cpp
  attention/work_tile_list_test.cpp
  attention/score_activation_test.cpp
  attention/short_keys/schedule_test.cpp
  attention/short_keys/split_sequence_test.cpp
  attention/pipeline_state_test.cpp
  cost/estimate_test.cpp
  cost/model_test.cpp
  cost/regret_test.cpp
  device/activation_test.cpp
  device/divisor_test.cpp
  device/dropout_test.cpp
  device/linear_table_test.cpp
  gemm/interleave_test.cpp
  gemm/schedule_test.cpp
  gemm/tile_shape_test.cpp
  host/activation_backward_planner_test.cpp
  host/attention_backward_planner_test.cpp
  host/attention_planner_test.cpp
  host/gate_planner_test.cpp
  host/left_out_dtype_test.cpp
  host/linear_norm_planner_test.cpp
  host/long_attention_planner_test.cpp
  host/long_backward_plan_test.cpp
  host/mlp_arguments_test.cpp
  host/norm_linear_arguments_test.cpp
  host/norm_linear_planner_test.cpp
  host/recent_results_test.cpp
  host/split_k_test.cpp
  host/streaming_planner_test.cpp
  host/validate_attention_backward_test.cpp
  host/validate_attention_test.cpp
  host/validate_backward_test.cpp
  host/validate_test.cpp
  host/work_queues_test.cpp
  norm/held_part_test.cpp
  norm/mailbox_test.cpp
  norm/moments_test.cpp
  norm/pivoted_sums_test.cpp
  norm/row_gradient_test.cpp
  norm/split_norm_test.cpp
  scheduler/protocol_test.cpp
  streaming/row_piece_test.cpp
  streaming/row_strips_test.cpp
  streaming/activation_backward_test.cpp
  streaming/streaming_grid_test.cpp)
target_link_libraries(host_tests PRIVATE freenorm_planner freenorm_replay GTest::gtest_main)
set_source_files_properties(cost/regret_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FREENORM_TIMINGS="${PROJECT_SOURCE_DIR}/benchmarks/costs/timings")
gtest_discover_tests(host_tests)

if(FREENORM_HAS_CUDA)
  add_executable(gpu_tests
    gpu/attention_backward_test.cpp
    gpu/attention_test.cpp
    gpu/fold_backward_test.cpp
    gpu/interface_test.cpp
    gpu/linear_norm_backward_test.cpp
    gpu/long_attention_backward_test.cpp
    gpu/long_attention_test.cpp
    gpu/mlp_test.cpp
    gpu/norm_linear_test.cpp
    gpu/normalize_backward_test.cpp
    gpu/normalize_block_test.cpp
    gpu/norms_apart_test.cpp
    gpu/portable_attention_test.cpp
    gpu/workspace_test.cpp)
  target_link_libraries(gpu_tests PRIVATE freenorm::freenorm CUDA::cudart_static GTest::gtest_main)
  gtest_discover_tests(gpu_tests)

  # The library's calls of these go to simulated/simulation.cpp, so these tests need no GPU.
  set(simulated
    cublasLtCreate cublasLtMatmul cublasLtMatmulAlgoCheck cublasLtMatmulAlgoGetHeuristic
    cudaDeviceGetAttribute cudaFuncSetAttribute cudaGetDevice cudaGetDriverEntryPointByVersion
    cudaLaunchKernelExC cudaMemset2DAsync cudaMemsetAsync cudaOccupancyMaxActiveClusters
    cudaSetDevice cudaStreamIsCapturing cudaThreadExchangeStreamCaptureMode)
  list(TRANSFORM simulated PREPEND LINKER:--wrap=)
  add_executable(simulated_tests
    simulated/driver_calls_test.cpp
    simulated/kernel_table_test.cpp
    simulated/launch_test.cpp
    simulated/random_calls.cpp
    simulated/shared_gpu_test.cpp
    simulated/simulation.cpp)
  target_include_directories(simulated_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(simulated_tests PRIVATE
    freenorm::freenorm CUDA::cudart_static CUDA::cublasLt GTest::gtest_main)
  target_link_options(simulated_tests PRIVATE ${simulated})
  gtest_discover_tests(simulated_tests)

  # An epilogue's parameters hold tensor maps, so these need CUDA's headers, but no GPU.
  target_sources(host_tests PRIVATE gemm/epilogue_steps_test.cpp)
  target_link_libraries(host_tests PRIVATE CUDA::toolkit)

  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  set(example ${CMAKE_CURRENT_BINARY_DIR}/example)
  add_test(NAME Package.Installs
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp --prefix ${prefix})
  add_test(NAME Package.IsFoundByAnotherProject
    COMMAND ${CMAKE_CTEST_COMMAND}
      --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${example}
      --build-generator ${CMAKE_GENERATOR}
      --build-makeprogram ${CMAKE_MAKE_PROGRAM}
      --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)
  # A test of its own, as --build-and-test would turn a skip into a failure.
  add_test(NAME Package.ExampleReplaysAGraph COMMAND ${example}/graph_replay)
  set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(Package.IsFoundByAnotherProject PROPERTIES
    FIXTURES_REQUIRED installed FIXTURES_SETUP example)
  set_tests_properties(Package.ExampleReplaysAGraph PROPERTIES
    FIXTURES_REQUIRED example SKIP_RETURN_CODE 77)
endif()

add_subdirectory(block)
add_subdirectory(heads)
