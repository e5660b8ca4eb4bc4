cmake_minimum_required(VERSION 3.26)
project(jaxnorm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

option(JAXNORM_DRIVERS "Build the programs of tests/native in place of the Python modules" OFF)
set(JAXNORM_SANITIZE "" CACHE STRING "Sanitizers for those programs, as -fsanitize takes them")
if(JAXNORM_SANITIZE)
  add_compile_options(-fsanitize=${JAXNORM_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${JAXNORM_SANITIZE})
endif()

if(JAXNORM_DRIVERS)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
endif()

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(ffi_sources call.cc row_call.cc columns.cc dropout.cc norm.cc softmax.cc)
list(TRANSFORM ffi_sources PREPEND common/ffi/)
add_library(jaxnorm_ffi OBJECT ${ffi_sources})
target_include_directories(jaxnorm_ffi SYSTEM PUBLIC ${jaxlib_dir}/include)

# The Python module around a back end's kernels. It exports only its entry point, so that it cannot
# clash with another library's copy of the CUDA runtime or of XLA's headers.
function(jaxnorm_module name)
  if(JAXNORM_DRIVERS)
    add_executable(driver${name} ${PROJECT_SOURCE_DIR}/tests/native/driver${name}.cc)
    target_link_libraries(driver${name} PRIVATE jaxnorm_ffi ${ARGN})
    return()
  endif()
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jaxnorm module.cc)
  target_link_libraries(${name} PRIVATE jaxnorm_ffi ${ARGN})
  if(APPLE)
    target_link_options(${name} PRIVATE LINKER:-exported_symbol,_PyInit_${name})
  else()
    set(exports ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
    file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit_${name}; local: *; };")
    target_link_options(${name} PRIVATE LINKER:--version-script=${exports})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION jaxnorm)
endfunction()

# Both back ends have a file of each of these names in ops/.
foreach(operation norm add_norm dropout softmax cross_entropy column_norm inner_softmax)
  list(APPEND operations ${operation}_forward ${operation}_backward)
endforeach()

add_subdirectory(cpu)

execute_process(
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/cuda_setup.py
  OUTPUT_VARIABLE cuda_setup COMMAND_ERROR_IS_FATAL ANY)
string(JSON cuda_wanted GET "${cuda_setup}" wanted)
if(NOT DEFINED JAXNORM_CUDA)
  set(JAXNORM_CUDA ${cuda_wanted})
endif()
if(NOT DEFINED JAXNORM_ROCM)
  set(JAXNORM_ROCM $ENV{JAXNORM_ROCM})
endif()
if(JAXNORM_ROCM AND JAXNORM_CUDA)
  message(FATAL_ERROR "One build serves one vendor: set JAXNORM_CUDA=OFF or JAXNORM_ROCM=OFF.")
elseif(JAXNORM_ROCM)
  include(tools/enable_hip.cmake)
  add_subdirectory(cuda)
elseif(JAXNORM_CUDA)
  include(tools/enable_cuda.cmake)
  add_subdirectory(cuda)
else()
  message(STATUS "jaxnorm: no GPU kernels")
endif()
