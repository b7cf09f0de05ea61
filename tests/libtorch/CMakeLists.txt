# The tests of dyt/torch.hpp, and its example, against an install. It needs no GoogleTest.
cmake_minimum_required(VERSION 3.21)
project(dyt_libtorch_tests LANGUAGES CXX)

find_package(dyt REQUIRED)
add_subdirectory(../../examples/libtorch example)

# Nothing refers to this library, but it loads torch's CUDA back end if there is one.
find_library(TORCH_BACKENDS torch REQUIRED)
add_executable(module_cases module_cases.cpp)
target_link_libraries(module_cases PRIVATE dyt::dyt libtorch
  -Wl,--no-as-needed,--allow-shlib-undefined ${TORCH_BACKENDS})
