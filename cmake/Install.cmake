# The component `library`: the library, its headers, and its files for CMake and pkg-config.
# None of them names the prefix, so the installed tree can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/dyt)
set(generated ${PROJECT_BINARY_DIR}/generated)

install(TARGETS dyt EXPORT dyt COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/dyt TYPE INCLUDE COMPONENT library PATTERN onnx.hpp EXCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/dyt COMPONENT library)

install(EXPORT dyt NAMESPACE dyt:: FILE dytTargets.cmake
  DESTINATION ${package_folder} COMPONENT library)
get_target_property(dyt_type dyt TYPE)
configure_file(cmake/dytConfig.cmake.in ${generated}/dytConfig.cmake @ONLY)
write_basic_package_version_file(${generated}/dytConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/dytConfig.cmake ${generated}/dytConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT library)

function(dyt_write_pkg_config file)
  foreach(folder LIBDIR INCLUDEDIR)
    # APPEND keeps a folder that was given as an absolute path.
    cmake_path(APPEND ${folder} "\${prefix}" ${CMAKE_INSTALL_${folder}})
  endforeach()
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX
    BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE way_up)

  # These go in Libs: a static library has no other copy to fall back on without --static.
  set(cflags "")
  set(libs "")
  set(cuda_variable "")
  if(NOT BUILD_SHARED_LIBS)
    set(cflags " -DDYT_STATIC")
    set(needed ${dyt_cxx_runtime})
    if(dyt_cuda)
      set(cuda_variable "cudalibdir=${CUDAToolkit_LIBRARY_DIR}\n")
      set(libs " -L\${cudalibdir}")
      list(PREPEND needed cudart_static ${CMAKE_DL_LIBS} rt)
    endif()
    list(JOIN needed " -l" needed)
    string(APPEND libs " -l${needed} -pthread")
  endif()
  configure_file(cmake/dyt.pc.in ${file} @ONLY)
endfunction()

dyt_write_pkg_config(${generated}/dyt.pc)
install(FILES ${generated}/dyt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT library)
