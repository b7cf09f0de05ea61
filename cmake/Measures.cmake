# How close a converted model is to its original. It is no part of the library of kernels, and is
# built only for what links it.
file(GLOB dyt_measures_sources CONFIGURE_DEPENDS src/measures/*.cpp)
add_library(dyt_measures STATIC EXCLUDE_FROM_ALL ${dyt_measures_sources})
set_target_properties(dyt_measures PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(dyt_measures PUBLIC include src)
target_compile_options(dyt_measures PRIVATE ${DYT_FLAGS})
# The namespace of the vector operations, here on the compiler's default instruction set.
target_compile_definitions(dyt_measures PRIVATE DYT_TARGET=measures)
