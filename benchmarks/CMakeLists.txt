find_package(benchmark REQUIRED)

add_executable(core_benchmark core_benchmark.cpp)
set(DYT_X86_UP_TO avx512)  # The program names all three.
dyt_compile_for_each_instruction_set(core_benchmark rms_norm.cpp)
target_compile_options(core_benchmark PRIVATE ${DYT_FLAGS})
target_link_libraries(core_benchmark PRIVATE dyt::dyt benchmark::benchmark)
