cmake_minimum_required(VERSION 3.21)
project(dyt VERSION 0.2.0 LANGUAGES CXX)
# project() gives our version to a parent that has none, and CPack would name its package by it.
if(NOT PROJECT_IS_TOP_LEVEL AND "${${CMAKE_PROJECT_NAME}_VERSION}" STREQUAL "")
  foreach(part "" _MAJOR _MINOR _PATCH _TWEAK)
    unset(CMAKE_PROJECT_VERSION${part} CACHE)
  endforeach()
endif()

option(DYT_HIGHWAY "Use Highway's headers if they are found" ON)
set(DYT_X86_UP_TO avx512 CACHE STRING "The widest kernels to build: sse2, avx2 or avx512")
set(DYT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for if nvcc can")
set(DYT_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90. Empty means Turing through Blackwell")
option(DYT_FAIL_ON_SPILL "Fail the build if a CUDA kernel spills a register" OFF)
option(DYT_INSTALL "Install the library, its headers and its package files" ${PROJECT_IS_TOP_LEVEL})
option(DYT_PYTHON "Build the Python extension" OFF)
option(DYT_NATIVE "Build dyt-onnx and its library, which need ONNX Runtime and more" OFF)
option(DYT_TESTS "Build the C++ tests" OFF)
option(DYT_BENCHMARKS "Build the C++ benchmarks" OFF)
option(DYT_WERROR "Treat warnings as errors" OFF)
set(DYT_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "dyt needs GCC or Clang, but the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Only explicit MulAdd calls fuse, so that a value does not depend on the loop that computed it.
set(DYT_FLAGS -Wall -Wextra -ffp-contract=off $<$<BOOL:${DYT_WERROR}>:-Werror>)
if(DYT_SANITIZE)
  add_compile_options(-fsanitize=${DYT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${DYT_SANITIZE})
endif()

find_package(Threads REQUIRED)

# The CUDA emulator of the tests builds on these too.
set(DYT_CUDA_HOST_SOURCES
  src/common/arguments.cpp
  src/common/error.cpp
  src/common/layer_arguments.cpp
  src/common/names.cpp
  src/cuda/layer.cpp
)
add_library(dyt
  ${DYT_CUDA_HOST_SOURCES}
  src/carrier/offsets.cpp
  src/common/element.cpp
  src/common/pool.cpp
  src/cpu/dispatch.cpp
  src/cpu/driver.cpp
  src/cpu/int8.cpp
  src/cpu/layer.cpp
  src/fit/activity.cpp
  src/recipe/abi.cpp
  src/recipe/automatic.cpp
  src/recipe/named.cpp
  src/fit/curve.cpp
  src/fit/fit.cpp
  src/fit/summary.cpp
)
add_library(dyt::dyt ALIAS dyt)
target_include_directories(dyt PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
# A parent in C alone has no C++ compiler to ask for the feature.
target_compile_features(dyt PUBLIC $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
target_compile_options(dyt PRIVATE ${DYT_FLAGS})
target_compile_definitions(dyt PRIVATE DYT_VERSION="${PROJECT_VERSION}")
target_link_libraries(dyt PRIVATE Threads::Threads)
include(cmake/Kernels.cmake)
include(cmake/Cuda.cmake)
include(cmake/Linking.cmake)
include(cmake/Parts.cmake)
if(DYT_NATIVE)
  include(cmake/Onnx.cmake)
endif()
if(DYT_INSTALL)
  include(cmake/Install.cmake)
endif()

if(DYT_PYTHON)
  add_subdirectory(bindings/python)
endif()
add_subdirectory(bindings/onnxruntime)
if(DYT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
# These need no GoogleTest. Unless it is set, DYT_CUDA_TESTS follows DYT_TESTS.
if(DYT_CUDA_TESTS OR (DYT_TESTS AND NOT DEFINED DYT_CUDA_TESTS))
  enable_testing()
  add_subdirectory(tests/cuda)
endif()
if(DYT_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
