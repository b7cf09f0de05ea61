cmake_minimum_required(VERSION 3.21)
project(dyt_ggml LANGUAGES CXX)

find_package(dyt REQUIRED)
find_package(ggml REQUIRED)
find_package(MLX REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(model checkpoint.cpp model.cpp)
target_include_directories(model PUBLIC .)
target_link_libraries(model PUBLIC dyt::dyt ggml::ggml-cpu PRIVATE mlx nlohmann_json::nlohmann_json)
# conda-forge's libraries need its C++ runtime, which may be newer than the compiler's.
target_link_directories(model PUBLIC ${GGML_LIB_DIR})

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE model)
