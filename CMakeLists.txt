cmake_minimum_required(VERSION 3.25)
project(freenorm VERSION 0.1.0 LANGUAGES CXX)

option(FREENORM_CUDA "Build the GPU library, if nvcc is found" ON)
option(FREENORM_TORCH "Build the PyTorch operators" OFF)
option(FREENORM_TESTS "Build the C++ tests" OFF)
option(FREENORM_STRICT "Fail on warnings, spills, serialised wgmma and ignored setmaxnreg" OFF)
option(FREENORM_BOUNDED_WAITS "Make a kernel that hangs name its barrier and trap" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)

# Validation and planning need no CUDA, so they are built and tested everywhere.
add_library(freenorm_planner OBJECT
  src/host/activation_backward_planner.cpp
  src/host/attention_planner.cpp
  src/host/linear_norm_cost.cpp
  src/host/linear_norm_planner.cpp
  src/host/long_attention_steps.cpp
  src/host/norm_linear_cost.cpp
  src/host/norm_linear_planner.cpp
  src/host/plan.cpp
  src/host/planning.cpp
  src/host/problem.cpp
  src/host/sweep_planner.cpp
  src/host/validate.cpp
  src/host/validate_attention.cpp
  src/host/validate_backward.cpp)
target_include_directories(freenorm_planner PUBLIC include src)

if(FREENORM_HAS_CUDA)
  include(cmake/Cutlass.cmake)

  add_library(freenorm_hopper OBJECT
    src/attention/long_keys/backward.cu
    src/attention/long_keys/forward.cu
    src/attention/long_keys/head_passes.cu
    src/attention/short_keys/backward.cu
    src/attention/short_keys/finish_key_gradients.cu
    src/attention/short_keys/forward.cu
    src/attention/wide_stream/passes.cu
    src/decode/decode.cu
    src/gemm/epilogues/activation_backward_bf16.cu
    src/gemm/epilogues/activation_backward_fp16.cu
    src/gemm/epilogues/norm_backward_bf16.cu
    src/gemm/epilogues/norm_backward_fp16.cu
    src/gemm/epilogues/post_norm_bf16.cu
    src/gemm/epilogues/post_norm_fp16.cu
    src/gemm/epilogues/pre_norm_bf16.cu
    src/gemm/epilogues/pre_norm_fp16.cu
    src/gemm/epilogues/residual_bf16.cu
    src/gemm/epilogues/residual_fp16.cu
    src/norm/fold.cu)
  set_target_properties(freenorm_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(freenorm_hopper PRIVATE include src)
  target_include_directories(freenorm_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # Handling subnormals would only lengthen the chains of reciprocals in the row exchange.
  target_compile_options(freenorm_hopper PRIVATE --ftz=true)
  # An assert is a call, and a call serialises wgmma.
  target_compile_definitions(freenorm_hopper PRIVATE
    NDEBUG $<$<BOOL:${FREENORM_BOUNDED_WAITS}>:FREENORM_BOUNDED_WAITS>)

  add_library(freenorm STATIC
    src/gemm/unfused_activation_backward.cu
    src/gemm/unfused_epilogue.cu
    src/host/attention.cpp
    src/host/attention_backward.cpp
    src/host/attention_launch.cpp
    src/host/cublaslt.cpp
    src/host/device_facts.cpp
    src/host/gemm_launch.cpp
    src/host/launch.cpp
    src/host/linear_activation_backward.cpp
    src/host/linear_norm.cpp
    src/host/linear_norm_backward.cpp
    src/host/long_attention_backward.cpp
    src/host/norm_linear.cpp
    src/host/norm_linear_launch.cpp
    src/host/normalize.cpp
    src/host/normalize_backward.cpp
    src/host/product.cpp
    src/host/wide_attention.cpp
    src/norm/column_sums.cu
    src/norm/fold_backward.cu
    src/norm/streaming_backward.cu
    src/norm/streaming_norm.cu
    $<TARGET_OBJECTS:freenorm_planner>
    $<TARGET_OBJECTS:freenorm_hopper>)
  add_library(freenorm::freenorm ALIAS freenorm)
  # Machine code for Ampere and Ada, Hopper and Blackwell; PTX for all that comes later.
  set_target_properties(freenorm PROPERTIES CUDA_ARCHITECTURES "80;90-real;100-real;120-real")
  target_compile_features(freenorm PUBLIC cxx_std_20)
  target_include_directories(freenorm
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
    PRIVATE src)
  target_link_libraries(freenorm PRIVATE CUDA::cudart_static CUDA::cublasLt)

  include(cmake/Package.cmake)
  if(FREENORM_TORCH)
    include(cmake/Torch.cmake)
  endif()
endif()

if(FREENORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
