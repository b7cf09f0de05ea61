# The parts of the core that work on whole models. They are no part of the library of kernels, and
# each is built only for what links it.
function(dyt_add_part name folder)
  file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} PUBLIC include src)
  target_compile_options(${name} PRIVATE ${DYT_FLAGS} ${ARGN})
endfunction()

# These two are on no hot path, so the time to compile matters more.
dyt_add_part(dyt_graph graph -O1)
dyt_add_part(dyt_export export -O1)

dyt_add_part(dyt_padding padding -O2 -fopenmp-simd)

dyt_add_part(dyt_converter convert -O2 -fopenmp-simd)
target_link_libraries(dyt_converter PUBLIC dyt::dyt dyt_graph)

dyt_add_part(dyt_measures measures)
# The namespace of the vector operations, here on the compiler's default instruction set.
target_compile_definitions(dyt_measures PRIVATE DYT_TARGET=measures)
