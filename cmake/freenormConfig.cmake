# Read by find_package(freenorm).
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(CUDAToolkit)
include(${CMAKE_CURRENT_LIST_DIR}/freenormTargets.cmake)
