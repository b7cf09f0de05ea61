# Compiles a source once for each instruction set; src/cpu/dispatch.cpp picks at run time.

if(DYT_HIGHWAY)
  find_path(DYT_HIGHWAY_INCLUDE_DIR hwy/highway.h)
endif()
if(DYT_HIGHWAY AND DYT_HIGHWAY_INCLUDE_DIR)
  set(dyt_simd highway)
else()
  set(dyt_simd portable)
endif()
message(STATUS "dyt: ${dyt_simd} kernels")

file(GLOB squashes CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src src/math/squash/*.hpp)
list(TRANSFORM squashes REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" squashes ${squashes})
file(CONFIGURE OUTPUT generated/all_squashes.hpp CONTENT "${squashes}")

# Further arguments are compiler flags.
function(dyt_compile_for owner source namespace name simd)
  set(target ${owner}_${namespace})
  add_library(${target} OBJECT ${source})
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
  target_compile_definitions(${target} PRIVATE DYT_TARGET=${namespace} DYT_TARGET_NAME="${name}")
  target_compile_options(${target} PRIVATE ${DYT_FLAGS} -fopenmp-simd ${ARGN})
  # The loops are unrolled by hand: -O3 only takes longer. A debug build gets this too: without
  # inlining, the linker could keep the AVX copy of a function that all objects share.
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:None>>:-O2>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns of the undefined vectors inside its own AVX-512 header.
    target_compile_options(${target} PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  if(DYT_SANITIZE MATCHES address)
    # Tracking the scope of every inlined vector makes this compile many times slower.
    target_compile_options(${target} PRIVATE -fno-sanitize-address-use-after-scope)
    # So do GCC's inlined checks, and its scheduling of them.
    target_compile_options(${target} PRIVATE
      "$<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0;-fno-schedule-insns>")
  endif()
  if(simd STREQUAL highway)
    target_compile_definitions(${target} PRIVATE DYT_HIGHWAY)
    target_include_directories(${target} SYSTEM PRIVATE ${DYT_HIGHWAY_INCLUDE_DIR})
  endif()
  target_sources(${owner} PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(dyt_compile_for_each_instruction_set owner source)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512cd -mavx512dq -mavx512vl)
    if(DYT_X86_UP_TO STREQUAL "avx512")
      dyt_compile_for(${owner} ${source} avx512 avx512 ${dyt_simd} ${avx512})
    endif()
    if(NOT DYT_X86_UP_TO STREQUAL "sse2")
      # With 16 registers, GCC spills less if it orders the instructions before it allocates them.
      dyt_compile_for(${owner} ${source} avx2 avx2 ${dyt_simd} ${avx2}
        $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns> $<$<CXX_COMPILER_ID:GNU>:-fsched-pressure>)
    endif()
    # Highway 1.0 has no SSE2 target, and converts float16 wrongly below AVX2.
    dyt_compile_for(${owner} ${source} baseline sse2 portable)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
    # Highway 1.0 marks every NEON function as +crypto. The kernels use none of those instructions.
    dyt_compile_for(${owner} ${source} baseline neon ${dyt_simd}
      $<$<STREQUAL:${dyt_simd},highway>:-march=armv8-a+crypto>)
  else()
    dyt_compile_for(${owner} ${source} baseline generic portable)
  endif()
endfunction()

if(NOT DYT_X86_UP_TO MATCHES "^(sse2|avx2|avx512)$")
  message(FATAL_ERROR "DYT_X86_UP_TO takes sse2, avx2 or avx512, but is '${DYT_X86_UP_TO}'")
endif()
dyt_compile_for_each_instruction_set(dyt src/cpu/target.cpp)
string(TOUPPER DYT_UP_TO_${DYT_X86_UP_TO} dyt_widest)
set_property(SOURCE src/cpu/dispatch.cpp PROPERTY COMPILE_DEFINITIONS ${dyt_widest})
