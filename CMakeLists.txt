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
  src/host/activation_backward/planner.cpp
  src/host/attention/planner.cpp
  src/host/linear_norm/cost.cpp
  src/host/linear_norm/planner.cpp
  src/host/attention/long_backward_plan.cpp
  src/host/norm_linear/cost.cpp
  src/host/norm_linear/planner.cpp
  src/host/planner/describe.cpp
  src/host/planner/planning.cpp
  src/host/gemm/problem.cpp
  src/host/normalize/planner.cpp
  src/host/validate/forward.cpp
  src/host/validate/attention.cpp
  src/host/validate/backward.cpp)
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
    src/streaming/fold.cu)
  set_target_properties(freenorm_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(freenorm_hopper PRIVATE include src)
  target_include_directories(freenorm_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # Handling subnormals would only lengthen the chains of reciprocals in the row exchange.
  target_compile_options(freenorm_hopper PRIVATE --ftz=true)
  # An assert is a call, and a call serialises wgmma.
  target_compile_definitions(freenorm_hopper PRIVATE
    NDEBUG $<$<BOOL:${FREENORM_BOUNDED_WAITS}>:FREENORM_BOUNDED_WAITS>)

  add_library(freenorm STATIC
    src/streaming/unfused_activation_backward.cu
    src/streaming/unfused_epilogue.cu
    src/host/attention/forward.cpp
    src/host/attention/backward.cpp
    src/host/attention/launch.cpp
    src/host/runtime/cublaslt.cpp
    src/host/runtime/device_facts.cpp
    src/host/gemm/launch.cpp
    src/host/runtime/launch.cpp
    src/host/activation_backward/backward.cpp
    src/host/linear_norm/forward.cpp
    src/host/linear_norm/backward.cpp
    src/host/attention/long_backward.cpp
    src/host/norm_linear/forward.cpp
    src/host/norm_linear/launch.cpp
    src/host/normalize/forward.cpp
    src/host/normalize/backward.cpp
    src/host/product/forward.cpp
    src/host/attention/wide_stream.cpp
    src/streaming/column_sums.cu
    src/streaming/fold_backward.cu
    src/streaming/streaming_backward.cu
    src/streaming/streaming_norm.cu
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
