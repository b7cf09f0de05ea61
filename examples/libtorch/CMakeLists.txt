# CMAKE_PREFIX_PATH names dyt's install, and libtorch's folder or that of Python's torch package.
cmake_minimum_required(VERSION 3.21)
project(dyt_libtorch_example LANGUAGES CXX)

find_package(dyt REQUIRED)

# Not find_package(Torch): for a CUDA build of torch, that needs a CUDA toolkit.
find_path(TORCH_HEADERS ATen/ATen.h REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(TORCH_C10 c10 REQUIRED)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE
  ${TORCH_HEADERS} ${TORCH_HEADERS}/torch/csrc/api/include)
target_link_libraries(libtorch INTERFACE ${TORCH_CPU} ${TORCH_C10})

add_executable(train train.cpp)
target_link_libraries(train PRIVATE dyt::dyt libtorch)
