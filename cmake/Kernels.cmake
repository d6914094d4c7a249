# Checks FREENORM_DTYPES and passes it to the compilers, and says how the kernels are compiled.

# Each dtype's name in the option, and its member of DType.
set(freenorm_dtypes bf16 fp16)
set(freenorm_dtype_bf16 kBFloat16)
set(freenorm_dtype_fp16 kFloat16)

set(unknown_dtypes ${FREENORM_DTYPES})
list(REMOVE_ITEM unknown_dtypes ${freenorm_dtypes})
if(unknown_dtypes OR NOT FREENORM_DTYPES)
  message(FATAL_ERROR
    "FREENORM_DTYPES is '${FREENORM_DTYPES}'; expected one or more of '${freenorm_dtypes}'.")
endif()
foreach(dtype IN LISTS freenorm_dtypes)
  if(NOT dtype IN_LIST FREENORM_DTYPES)
    string(TOUPPER ${dtype} name)
    add_compile_definitions(FREENORM_WITHOUT_${name})  # See src/device/built_dtypes.h.
  endif()
endforeach()

# freenorm_add_kernel_objects(TARGET ARCHITECTURES [SOURCE...]) makes an object library of kernels
# that use the tensor cores. It is part of freenorm.
function(freenorm_add_kernel_objects target architectures)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # Handling subnormals would only lengthen the chains of reciprocals in the row exchange.
  target_compile_options(${target} PRIVATE --ftz=true)
  # An assert is a call, and a call serialises wgmma.
  target_compile_definitions(${target} PRIVATE
    NDEBUG $<$<BOOL:${FREENORM_BOUNDED_WAITS}>:FREENORM_BOUNDED_WAITS>)
  target_sources(freenorm PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
