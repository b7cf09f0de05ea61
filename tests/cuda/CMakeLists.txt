# The same cases run on the emulator and, where the build has CUDA, on a card.
set(cases main.cpp layer_cases.cpp stream_cases.cpp)
set(test_headers . ${PROJECT_SOURCE_DIR}/tests/cpp)

set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# The CUDA back end, with the emulator in place of nvcc and the CUDA runtime.
list(TRANSFORM DYT_CUDA_HOST_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE host_sources)
add_library(dyt_cuda_host OBJECT ${host_sources})
target_include_directories(dyt_cuda_host PRIVATE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(dyt_cuda_host PRIVATE DYT_STATIC DYT_VERSION="${PROJECT_VERSION}")
target_compile_options(dyt_cuda_host PRIVATE ${DYT_FLAGS} -O1)
# clang-tidy reads these as part of dyt. A second reading makes it misjudge va_list.
set_target_properties(dyt_cuda_host PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_library(dyt_emulated STATIC $<TARGET_OBJECTS:dyt_cuda_host>
  ${PROJECT_SOURCE_DIR}/src/cuda/launch.cpp
  emulator/kernels.cpp emulator/runtime.cpp emulator/threads.cpp)
target_include_directories(dyt_emulated PUBLIC emulator ${test_headers}
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(dyt_emulated PUBLIC DYT_STATIC PRIVATE DYT_CUDA_ARCHITECTURES="emulator")
target_compile_options(dyt_emulated PUBLIC ${DYT_FLAGS} -O1 -fno-strict-aliasing)
if(DYT_SANITIZE MATCHES address)
  target_compile_options(dyt_emulated PUBLIC -fno-sanitize-address-use-after-scope)
endif()
target_link_libraries(dyt_emulated PUBLIC Threads::Threads)

add_executable(cuda_emulator ${cases} emulator/planted_faults.cpp)
target_link_libraries(cuda_emulator PRIVATE dyt_emulated)
add_test(NAME cuda_emulator COMMAND cuda_emulator)
set_tests_properties(cuda_emulator PROPERTIES LABELS cuda-emulator)

function(dyt_expect_report fault report)
  add_test(NAME cuda_emulator_finds_${fault} COMMAND cuda_emulator Planted${fault})
  set_tests_properties(cuda_emulator_finds_${fault} PROPERTIES LABELS cuda-emulator
    PASS_REGULAR_EXPRESSION ${report} ENVIRONMENT TSAN_OPTIONS=halt_on_error=1)
endfunction()
dyt_expect_report(LostBlock "FAILED.*not within")
dyt_expect_report(DivergentBarrier "divergent barrier")
if(DYT_SANITIZE MATCHES thread)
  dyt_expect_report(MissingBarrier "data race.*write_partials")
endif()
if(DYT_SANITIZE MATCHES address)
  dyt_expect_report(Overrun "heap-buffer-overflow.*__stwb")
endif()
if(DYT_SANITIZE MATCHES undefined)
  dyt_expect_report(MisalignedStore "store to misaligned address")
endif()

if(dyt_cuda)
  add_executable(cuda_card ${cases})
  target_include_directories(cuda_card PRIVATE ${test_headers})
  target_compile_options(cuda_card PRIVATE ${DYT_FLAGS} -O1)
  target_link_libraries(cuda_card PRIVATE dyt::dyt CUDA::cudart_static)
  add_test(NAME cuda_card COMMAND cuda_card)
  set_tests_properties(cuda_card PROPERTIES SKIP_RETURN_CODE 77)

  add_test(NAME cuda_wide_accesses
    COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/wide_accesses.sh ${PROJECT_BINARY_DIR}/cuda)
  add_test(NAME cuda_spills_fail_the_build
    COMMAND ${dyt_nvcc} ${dyt_refuse_spills} -arch=sm_80 -cubin
      ${CMAKE_CURRENT_SOURCE_DIR}/spill.cu -o spill.cubin)
  set_tests_properties(cuda_spills_fail_the_build PROPERTIES
    PASS_REGULAR_EXPRESSION "error *: Registers are spilled")
endif()

# The extension module again, from the same objects. The emulator comes first among the libraries,
# so the linker takes the CUDA back end from there.
if(DYT_PYTHON AND NOT BUILD_SHARED_LIBS AND NOT DYT_SANITIZE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(emulated_core MODULE emulator/controls.cpp $<TARGET_OBJECTS:_core>)
  target_link_libraries(emulated_core PRIVATE dyt_emulated $<TARGET_PROPERTY:_core,LINK_LIBRARIES>)
  add_dependencies(emulated_core _core)

  function(dyt_add_pytest name core)
    add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      COMMAND ${CMAKE_COMMAND} -E env DYT_TEST_CORE=$<TARGET_FILE:${core}> OMP_NUM_THREADS=1
        PYTHONPATH=${PROJECT_SOURCE_DIR}/python
        ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider ${ARGN})
  endfunction()
  dyt_add_pytest(cuda_from_python emulated_core
    tests/cuda/python/test_layer.py tests/cuda/python/test_first_use.py)
  set_tests_properties(cuda_from_python PROPERTIES LABELS cuda-emulator)
  dyt_add_pytest(cuda_unreachable_from_python _core tests/cuda/python/test_unreachable.py)
endif()
