# The CUDA back end, or its stand-in. Sets dyt_cuda to whether the kernels are built.
#
# nvcc runs as a plain command, not as a CMake language: a project that adds dyt need not enable
# CUDA itself, and one pass of nvcc's slow front end serves several architectures.

# A register spill, or any other use of local memory, only costs speed, and depends on nvcc's version.
set(dyt_refuse_spills -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)

# Sets `problem` to why nvcc cannot build the kernels, or to nothing.
function(dyt_probe_nvcc problem)
  set(${problem} "" PARENT_SCOPE)
  if(CMAKE_CROSSCOMPILING)
    set(${problem} "this is a cross build" PARENT_SCOPE)
  elseif(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart_static)
    set(${problem} "no CUDA toolkit was found" PARENT_SCOPE)
  elseif(CUDAToolkit_VERSION VERSION_LESS 12)
    set(${problem} "nvcc is ${CUDAToolkit_VERSION}, and C++20 needs 12" PARENT_SCOPE)
  elseif(NOT DYT_NVCC_THAT_WORKS STREQUAL "${dyt_nvcc}")
    set(probe ${PROJECT_BINARY_DIR}/generated/probe.cu)
    file(WRITE ${probe}
      "#include <algorithm>\n#include <cuda_bf16.h>\n__global__ void probe() {}\n")
    execute_process(COMMAND ${dyt_nvcc} -c ${probe} -o ${probe}.o
      RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(failed)
      set(${problem} "nvcc fails with ${CMAKE_CXX_COMPILER}:\n${output}" PARENT_SCOPE)
    else()
      set(DYT_NVCC_THAT_WORKS "${dyt_nvcc}" CACHE INTERNAL "")
    endif()
  endif()
endfunction()

function(dyt_add_cuda_kernels)
  # Code for x.0 runs on every x.y, so these cover Turing, Ampere and Ada, Hopper, and Blackwell.
  set(architectures 75 80 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100 120)
  endif()
  if(DYT_CUDA_ARCHITECTURES)
    set(architectures ${DYT_CUDA_ARCHITECTURES})
  endif()
  list(SORT architectures COMPARE NATURAL)

  set(names "")
  set(codes "")
  foreach(number ${architectures})
    if(NOT number MATCHES "^[0-9]+$" OR number LESS 75)
      message(FATAL_ERROR "DYT_CUDA_ARCHITECTURES takes numbers from 75 on, but has '${number}'")
    endif()
    # The kernels use nothing newer than Ampere's rounding to bfloat16.
    set(ptx compute_80)
    if(number LESS 80)
      set(ptx compute_75)
    endif()
    list(APPEND codes -gencode=arch=${ptx},code=sm_${number})
    string(APPEND names "sm_${number} ")
  endforeach()
  # The driver compiles this for any later card.
  list(APPEND codes -gencode=arch=${ptx},code=${ptx})
  string(APPEND names ${ptx})
  message(STATUS "dyt: CUDA kernels for ${names}")

  set(strictness "")
  if(DYT_FAIL_ON_SPILL)
    set(strictness ${dyt_refuse_spills})
  endif()

  # The folder keeps the PTX, which a test reads. Only explicit MulAdd calls fuse, as on the CPU.
  set(folder ${PROJECT_BINARY_DIR}/cuda)
  set(source ${PROJECT_SOURCE_DIR}/src/cuda/kernels.cu)
  add_custom_command(OUTPUT ${folder}/kernels.o
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}
    COMMAND ${dyt_nvcc} ${strictness} ${codes} --threads=0 -O1 --fmad=false -Xfatbin=-compress-all
      -Xcompiler=-fPIC,-fvisibility=hidden --keep --keep-dir=${folder}
      -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_BINARY_DIR}/generated
      -MD -MF ${folder}/kernels.d -c ${source} -o ${folder}/kernels.o
    DEPENDS ${source} DEPFILE ${folder}/kernels.d COMMENT "Building the CUDA kernels" VERBATIM)
  target_sources(dyt PRIVATE src/cuda/context.cpp src/cuda/launch.cpp ${folder}/kernels.o)
  target_compile_definitions(dyt PRIVATE DYT_CUDA_ARCHITECTURES="${names}")
  # The static runtime looks for the driver at its first call, so a machine without one can load it.
  target_link_libraries(dyt PRIVATE CUDA::cudart_static)
endfunction()

set(dyt_cuda OFF)
if(DYT_CUDA)
  if(NOT CMAKE_CROSSCOMPILING)
    find_package(CUDAToolkit QUIET)
  endif()
  set(dyt_nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -ccbin=${CMAKE_CXX_COMPILER})
  dyt_probe_nvcc(problem)
  if(NOT problem)
    set(dyt_cuda ON)
  elseif(NOT DYT_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "DYT_CUDA is ${DYT_CUDA}, but ${problem}")
  endif()
else()
  set(problem "DYT_CUDA is off")
endif()

if(dyt_cuda)
  dyt_add_cuda_kernels()
else()
  message(STATUS "dyt: no CUDA kernels, since ${problem}")
  target_sources(dyt PRIVATE src/cuda/absent.cpp)
endif()
