# Finds nvcc, sets FREENORM_HAS_CUDA, and chooses flags for both compilers.

set(FREENORM_HAS_CUDA OFF)
if(FREENORM_CUDA)
  find_package(CUDAToolkit QUIET)
  # nvcc 12.9 takes a pointer of the attention kernels for a local one, and stops.
  if(CUDAToolkit_NVCC_EXECUTABLE AND
     (CUDAToolkit_VERSION VERSION_LESS 12.8 OR CUDAToolkit_VERSION MATCHES "^12\\.9\\."))
    message(FATAL_ERROR
      "freenorm needs CUDA 12.8, or 13.0 or later, and ${CUDAToolkit_NVCC_EXECUTABLE} is of "
      "${CUDAToolkit_VERSION}. Set CUDAToolkit_ROOT to such a toolkit, or FREENORM_CUDA=OFF to "
      "build without GPU kernels.")
  elseif(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(FREENORM_HAS_CUDA ON)
  endif()
endif()

find_program(FREENORM_CCACHE ccache)
if(FREENORM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${FREENORM_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${FREENORM_CCACHE})
endif()

# A switch that forgets a new dtype is an error in every build.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Werror=switch>")
if(FREENORM_STRICT)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

if(NOT FREENORM_HAS_CUDA)
  message(STATUS "freenorm: not using nvcc, so building no GPU kernels")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
set(CMAKE_CUDA_ARCHITECTURES 80)  # Only for CMake's own checks; each target has its list.
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's, which does not know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
# Bounded waits print, which costs a stack and serialises wgmma.
if(FREENORM_STRICT AND NOT FREENORM_BOUNDED_WAITS)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/reject_slow_kernels.sh)
endif()
