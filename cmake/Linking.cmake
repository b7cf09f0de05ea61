# What a shared library exports, and what a program must link beside a static one.

# The C++ runtime, which a C compiler's driver does not add.
set(dyt_cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER dyt_cxx_runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(REMOVE_DUPLICATES dyt_cxx_runtime)

if(BUILD_SHARED_LIBS)
  set_target_properties(dyt PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  # Hidden visibility does not reach the standard library's templates.
  if(APPLE)
    target_link_options(dyt PRIVATE LINKER:-exported_symbol,_dyt_*)
  else()
    target_link_options(dyt PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
    set_property(TARGET dyt APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
  endif()
else()
  target_compile_definitions(dyt PUBLIC DYT_STATIC)
  foreach(library ${dyt_cxx_runtime})
    target_link_libraries(dyt INTERFACE $<$<LINK_LANGUAGE:C>:${library}>)
  endforeach()
endif()
