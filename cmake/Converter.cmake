# The converter of trained models. It is no part of the library of kernels, and is built only for
# what links it.
file(GLOB dyt_converter_sources CONFIGURE_DEPENDS src/convert/*.cpp)
add_library(dyt_converter STATIC EXCLUDE_FROM_ALL ${dyt_converter_sources})
set_target_properties(dyt_converter PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(dyt_converter PUBLIC include src)
target_compile_options(dyt_converter PRIVATE ${DYT_FLAGS} -O2 -fopenmp-simd)
target_link_libraries(dyt_converter PUBLIC dyt::dyt dyt_graph)
