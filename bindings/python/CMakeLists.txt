find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds an installed package's folder without importing it.
function(dyt_find_package_folder result package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${package} is missing: pip install nanobind apache-tvm-ffi")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

dyt_find_package_folder(nanobind_folder nanobind)
dyt_find_package_folder(dlpack_folder tvm_ffi)  # only for its copy of dlpack.h
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

# Every source file here is part of the module.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN dyt ${sources})
# Most of a file's time goes into the same headers, so all are compiled as one.
set_target_properties(_core nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_core SYSTEM PRIVATE ${dlpack_folder}/include)
target_compile_options(_core PRIVATE ${DYT_FLAGS} -O2)
target_link_libraries(_core PRIVATE dyt::dyt dyt_converter dyt_export dyt_measures dyt_padding
  ${CMAKE_DL_LIBS})
install(TARGETS _core LIBRARY DESTINATION dyt COMPONENT python)
# `dyt build-node` compiles these on the user's machine.
install(DIRECTORY node/ ${PROJECT_SOURCE_DIR}/include/ DESTINATION dyt/node COMPONENT python)
