cmake_minimum_required(VERSION 3.21)
project(dyt_ggml_benchmark LANGUAGES CXX)

add_subdirectory(../../examples/ggml example)
add_executable(ggml_benchmark ggml_benchmark.cpp)
target_link_libraries(ggml_benchmark PRIVATE model)
