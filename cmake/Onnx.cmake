# The converter of ONNX files: the library dyt::onnx, and the command dyt-onnx on it.
# tools/native.sh fetches what they need.
find_package(ONNX CONFIG REQUIRED)
find_package(onnxruntime CONFIG REQUIRED)
find_package(OpenBLAS CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(xtensor 0.25 CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_library(DYT_GD_LIBRARY gd REQUIRED)
find_library(DYT_EXIF_LIBRARY exif REQUIRED)
find_path(DYT_ORT_CXX_INCLUDE_DIR onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

file(GLOB dyt_onnx_sources CONFIGURE_DEPENDS src/onnx/*.cpp)
add_library(dyt_onnx SHARED ${dyt_onnx_sources})
add_library(dyt::onnx ALIAS dyt_onnx)
target_include_directories(dyt_onnx PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(dyt_onnx SYSTEM PRIVATE ${DYT_ORT_CXX_INCLUDE_DIR} ${OpenBLAS_INCLUDE_DIRS})
target_compile_features(dyt_onnx PUBLIC cxx_std_20)
target_link_libraries(dyt_onnx PRIVATE dyt_converter dyt_measures ONNX::onnx ONNX::onnx_proto
  onnxruntime::onnxruntime ${OpenBLAS_LIBRARIES} fmt::fmt xtensor ${DYT_GD_LIBRARY} ${DYT_EXIF_LIBRARY})
# conda-forge's libraries need its C++ runtime, which is often newer than the system's.
cmake_path(GET OpenBLAS_LIBRARIES PARENT_PATH dyt_their_folder)
if(EXISTS ${dyt_their_folder}/libstdc++.so.6)
  target_link_libraries(dyt_onnx PUBLIC ${dyt_their_folder}/libstdc++.so.6)
endif()
set_target_properties(dyt_onnx PROPERTIES
  EXPORT_NAME onnx VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

file(GLOB dyt_command_sources CONFIGURE_DEPENDS src/command/*.cpp)
add_executable(dyt-onnx ${dyt_command_sources})
target_include_directories(dyt-onnx PRIVATE src)
target_compile_definitions(dyt-onnx PRIVATE DYT_VERSION="${PROJECT_VERSION}")
target_link_libraries(dyt-onnx PRIVATE dyt::onnx CLI11::CLI11 nlohmann_json::nlohmann_json fmt::fmt)

include(GNUInstallDirs)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR
  BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE dyt_way_to_libraries)
# Most of a file's time goes into protobuf's headers, so each target is compiled as one.
set_target_properties(dyt_onnx dyt-onnx PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  INSTALL_RPATH "$ORIGIN/${dyt_way_to_libraries};${dyt_their_folder}" INSTALL_RPATH_USE_LINK_PATH ON)
# The arithmetic is the core's, the runtime's and the BLAS's. Under the sanitizers, optimising
# would take minutes.
target_compile_options(dyt_onnx PRIVATE ${DYT_FLAGS} -O1)
if(DYT_SANITIZE)
  target_compile_options(dyt_onnx PRIVATE -O0)
endif()
target_compile_options(dyt-onnx PRIVATE ${DYT_FLAGS} -O0)

if(DYT_INSTALL)
  install(TARGETS dyt-onnx COMPONENT onnx)
  install(TARGETS dyt_onnx EXPORT dyt-onnx COMPONENT onnx
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES include/dyt/onnx.hpp DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dyt COMPONENT onnx)
  install(EXPORT dyt-onnx NAMESPACE dyt:: FILE dyt-onnx-config.cmake
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/dyt-onnx COMPONENT onnx)
endif()
