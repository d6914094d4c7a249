# Sets CUTLASS_INCLUDE_DIR: the headers under CUTLASS_ROOT if that is given, and otherwise those in
# NVIDIA's wheel, which pip fetches from the user's own index.

set(cutlass_version 4.2.0.0)
set(cutlass_sha256 f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6)
set(cutlass_download ${PROJECT_BINARY_DIR}/_deps/cutlass)
set(cutlass_headers cutlass_library/source/include)

find_path(CUTLASS_INCLUDE_DIR cute/arch/mma_sm90_gmma.hpp
  PATHS ${CUTLASS_ROOT} ENV CUTLASS_ROOT PATH_SUFFIXES include ${cutlass_headers} NO_DEFAULT_PATH)
if(CUTLASS_INCLUDE_DIR)
  return()
endif()

message(STATUS "freenorm: fetching CUTLASS ${cutlass_version}")
find_package(Python REQUIRED COMPONENTS Interpreter)
file(WRITE ${cutlass_download}/requirements.txt
  "nvidia-cutlass==${cutlass_version} --hash=sha256:${cutlass_sha256}\n")
execute_process(
  COMMAND ${Python_EXECUTABLE} -m pip download --no-deps --requirement requirements.txt
  WORKING_DIRECTORY ${cutlass_download}
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "pip could not fetch CUTLASS. Set CUTLASS_ROOT to a copy of version 4.2 or "
                      "later, or FREENORM_CUDA=OFF to build without GPU kernels.")
endif()
file(ARCHIVE_EXTRACT INPUT ${cutlass_download}/nvidia_cutlass-${cutlass_version}-py3-none-any.whl
  DESTINATION ${cutlass_download} PATTERNS ${cutlass_headers}/*)
set(CUTLASS_INCLUDE_DIR ${cutlass_download}/${cutlass_headers} CACHE PATH "CUTLASS's headers" FORCE)
