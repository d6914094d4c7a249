# Builds the PyTorch operators against whichever PyTorch the interpreter has, CPU-only or not.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS ${torch_dir}/include/torch/csrc/stable/device.h)
  message(FATAL_ERROR "The PyTorch operators need PyTorch 2.10 or later in ${Python_EXECUTABLE}.")
endif()

add_library(freenorm_torch MODULE
  src/torch/attention_operators.cpp
  src/torch/backward_operators.cpp
  src/torch/binding.cpp
  src/torch/call.cpp
  src/torch/forward_operators.cpp
  src/torch/heads_operators.cpp
  src/torch/operands.cpp)
target_include_directories(freenorm_torch PRIVATE src)
target_include_directories(freenorm_torch SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(freenorm_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(freenorm_torch PRIVATE
  freenorm CUDA::cudart_static ${torch_dir}/lib/libtorch_cpu.so)
# Our copy of the CUDA runtime stays private, and so cannot clash with PyTorch's.
target_link_options(freenorm_torch PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
# `import torch` has loaded libtorch_cpu, and usually cuBLASLt. If not, that comes from the toolkit.
set_target_properties(freenorm_torch PROPERTIES
  CXX_VISIBILITY_PRESET hidden INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})

install(TARGETS freenorm_torch LIBRARY DESTINATION freenorm COMPONENT python EXCLUDE_FROM_ALL)
