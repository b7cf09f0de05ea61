# An installed GoogleTest if there is one; else Debian's copy of its sources, else a download.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(GTest QUIET)
endif()
if(NOT GTest_FOUND)
  include(FetchContent)
  if(EXISTS /usr/src/googletest/CMakeLists.txt)
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
  endif()
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2)
  FetchContent_MakeAvailable(googletest)
endif()

function(dyt_add_gtest name)
  add_executable(${name} ${ARGN})
  # Most of a file's time goes into GoogleTest's headers, so all are compiled as one.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE ${DYT_FLAGS} -O1)
  target_include_directories(${name} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE GTest::gtest_main Threads::Threads)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp ../cuda/*_test.cpp)
set(parts dyt_converter dyt_measures)
if(DYT_SANITIZE STREQUAL thread)
  set(sources threads_test.cpp)
  set(parts "")
endif()
dyt_add_gtest(core_test ${sources})
target_link_libraries(core_test PRIVATE dyt::dyt ${parts})

# These parts run no kernel and start no thread.
file(GLOB sources CONFIGURE_DEPENDS parts/*_test.cpp)
dyt_add_gtest(parts_test ${sources})
target_link_libraries(parts_test PRIVATE dyt_export dyt_padding)

if(TARGET dyt_avx512)
  add_test(NAME kernel_symbols
    COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/kernel_symbols.sh ${CMAKE_NM}
      $<TARGET_OBJECTS:dyt_avx2> $<TARGET_OBJECTS:dyt_avx512>)
endif()
