# A model's graph, and the queries on it. It is no part of the library of kernels, and is built only
# for what links it.
file(GLOB dyt_graph_sources CONFIGURE_DEPENDS src/graph/*.cpp)
add_library(dyt_graph STATIC EXCLUDE_FROM_ALL ${dyt_graph_sources})
set_target_properties(dyt_graph PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(dyt_graph PUBLIC include src)
# No query is on a hot path, so the time to compile matters more.
target_compile_options(dyt_graph PRIVATE ${DYT_FLAGS} -O1)
