# Installs the C++ library for find_package(freenorm).

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/freenorm)
write_basic_package_version_file(freenormConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS freenorm EXPORT freenormTargets COMPONENT cpp)
install(DIRECTORY include/freenorm TYPE INCLUDE COMPONENT cpp)
install(EXPORT freenormTargets NAMESPACE freenorm:: DESTINATION ${package_dir} COMPONENT cpp)
install(FILES cmake/freenormConfig.cmake ${PROJECT_BINARY_DIR}/freenormConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT cpp)
