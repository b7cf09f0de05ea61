cmake_minimum_required(VERSION 3.21)
project(dyt_example LANGUAGES CXX)

find_package(dyt REQUIRED)
add_executable(example example.cpp)
target_link_libraries(example PRIVATE dyt::dyt)
