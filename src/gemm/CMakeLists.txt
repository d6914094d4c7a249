target_sources(freenorm_hopper PRIVATE make_dropout_bits.cu)

# Compiles instances.cu for each row of kernel_table.h in each dtype. The pairs compile in parallel,
# and a new row recompiles no other.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernel_table.h)
file(STRINGS kernel_table.h rows REGEX "^FREENORM_GEMM_ROW")
foreach(row IN LISTS rows)
  if(NOT row MATCHES "\\(([A-Za-z0-9]+), ([a-z0-9_]+), ([A-Za-z0-9]+)\\)")
    message(FATAL_ERROR "kernel_table.h has '${row}'; expected (Epilogue, header, tiles).")
  endif()
  set(epilogue ${CMAKE_MATCH_1})
  set(header ${CMAKE_MATCH_2})
  set(tiles ${CMAKE_MATCH_3})
  foreach(dtype IN LISTS FREENORM_DTYPES)
    freenorm_add_kernel_objects(freenorm_${header}_${dtype} 90a-real instances.cu)
    target_compile_definitions(freenorm_${header}_${dtype} PRIVATE
      FREENORM_EPILOGUE=${epilogue}
      FREENORM_EPILOGUE_HEADER="gemm/epilogues/${header}.cuh"
      FREENORM_TILES=${tiles}
      FREENORM_DTYPE=${freenorm_dtype_${dtype}})
  endforeach()
endforeach()
