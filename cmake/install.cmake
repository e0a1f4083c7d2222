# What `cmake --install` and the wheel contain.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# oneTBB travels with us, unmodified, with the notices that its binary came with.
function(hostadam_bundle_tbb destination)
  get_target_property(library TBB::tbb LOCATION_RELEASE)
  file(REAL_PATH "${library}" library)
  install(FILES "${library}" DESTINATION "${destination}" RENAME libtbb.so.12)
  cmake_path(GET library PARENT_PATH libdir)
  file(GLOB notices
    "${libdir}/python*/site-packages/tbb-*.dist-info/LICENSE.txt"
    "${libdir}/../share/doc/tbb/licensing/*"
    "${libdir}/../share/doc/TBB/LICENSE.txt"
    "${libdir}/../../share/doc/libtbb12/copyright")
  install(FILES ${notices} DESTINATION "${destination}/tbb-licence")
endfunction()

if(SKBUILD)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION hostadam)
  hostadam_bundle_tbb(hostadam/lib)
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/hostadam")
if(hostadam_tbb_is_from_wheel)
  set_target_properties(hostadam PROPERTIES INSTALL_RPATH "$ORIGIN/hostadam")
  hostadam_bundle_tbb("${CMAKE_INSTALL_LIBDIR}/hostadam")
else()
  set_target_properties(hostadam PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
install(TARGETS hostadam EXPORT hostadamTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT hostadamTargets NAMESPACE hostadam:: DESTINATION "${package}")
if(HOSTADAM_LIBTORCH)
  install(TARGETS hostadam_libtorch EXPORT hostadamLibtorchTargets)
  install(EXPORT hostadamLibtorchTargets NAMESPACE hostadam:: DESTINATION "${package}")
endif()
install(DIRECTORY include/hostadam TYPE INCLUDE)
install(FILES LICENSE NOTICE third_party/licences/xsimd.txt TYPE DOC)

configure_package_config_file(cmake/hostadamConfig.cmake.in hostadamConfig.cmake
  INSTALL_DESTINATION "${package}")
write_basic_package_version_file(hostadamConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/hostadamTorch.cmake "${PROJECT_BINARY_DIR}/hostadamConfig.cmake"
  "${PROJECT_BINARY_DIR}/hostadamConfigVersion.cmake" DESTINATION "${package}")
