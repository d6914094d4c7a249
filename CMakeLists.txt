cmake_minimum_required(VERSION 3.25)
project(freenorm VERSION 0.1.0 LANGUAGES CXX)

option(FREENORM_CUDA "Build the GPU library, if nvcc is found" ON)
option(FREENORM_TORCH "Build the PyTorch operators" OFF)
option(FREENORM_TESTS "Build the C++ tests" OFF)
option(FREENORM_COSTS "Build the library with which the cost model is fitted" OFF)
option(FREENORM_STRICT "Fail on warnings, spills, serialised wgmma and ignored setmaxnreg" OFF)
option(FREENORM_BOUNDED_WAITS "Make a kernel that hangs name its barrier and trap" OFF)
set(FREENORM_DTYPES "bf16;fp16" CACHE STRING "The dtypes of the fused kernels and of attention")
# Machine code for Ampere and Ada, Hopper and Blackwell; PTX for all that comes later.
set(FREENORM_ARCHITECTURES "80;90-real;100-real;120-real" CACHE STRING
  "The GPUs of the streaming and the portable kernels, written as for CUDA_ARCHITECTURES")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Kernels.cmake)

# Each folder of src/ adds its files to these targets:
#
#   freenorm_planner   Validation and planning, which need no CUDA, and so are tested everywhere.
#   freenorm_hopper    The kernels that need Hopper.
#   freenorm_portable  The attention kernels for every GPU.
#   freenorm           The launches, and the streaming kernels. It includes the others.
add_library(freenorm_planner OBJECT)
target_include_directories(freenorm_planner PUBLIC include src)

if(FREENORM_HAS_CUDA)
  include(cmake/Cutlass.cmake)

  add_library(freenorm STATIC $<TARGET_OBJECTS:freenorm_planner>)
  add_library(freenorm::freenorm ALIAS freenorm)
  set_target_properties(freenorm PROPERTIES CUDA_ARCHITECTURES "${FREENORM_ARCHITECTURES}")
  target_compile_features(freenorm PUBLIC cxx_std_20)
  target_include_directories(freenorm
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
    PRIVATE src)
  target_link_libraries(freenorm PRIVATE CUDA::cudart_static CUDA::cublasLt)

  freenorm_add_kernel_objects(freenorm_hopper 90a-real)
  add_subdirectory(src/attention)
  add_subdirectory(src/decode)
  add_subdirectory(src/device)
  add_subdirectory(src/gemm)
  add_subdirectory(src/streaming)
  add_subdirectory(src/heads)

  include(cmake/Package.cmake)
  if(FREENORM_TORCH)
    include(cmake/Torch.cmake)
  endif()
else()
  add_custom_target(freenorm)  # Takes the launches' sources, and compiles none.
endif()
add_subdirectory(src/host)
add_subdirectory(src/scheduler)

if(FREENORM_TESTS OR FREENORM_COSTS)
  add_subdirectory(benchmarks/costs)
endif()
if(FREENORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
