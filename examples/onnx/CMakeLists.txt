cmake_minimum_required(VERSION 3.21)
project(dyt_onnx_example LANGUAGES CXX)

find_package(dyt-onnx REQUIRED)
add_executable(convert convert.cpp)
target_link_libraries(convert PRIVATE dyt::onnx)
