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

set(ffi_sources call.cc row_call.cc columns.cc dropout.cc gate.cc norm.cc rms_fusions.cc softmax.cc)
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
  # A module needs no GIL: XLA's threads share all its state without one.
  nanobind_add_module(${name} STABLE_ABI FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS
                      NB_DOMAIN jaxnorm module.cc)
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
foreach(operation norm add_norm gated_norm rotated_norm sandwich gate dropout softmax cross_entropy
                  soft_cross_entropy column_norm inner_softmax)
  list(APPEND operations ${operation}_forward ${operation}_backward)
endforeach()
list(APPEND operations cross_entropy_with_gradient)

add_subdirectory(cpu)

# Runs a script of tools/. The scripts read their settings from the environment.
function(ask answer script)
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/${script} ${ARGN}
                  OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
  set(${answer} "${printed}" PARENT_SCOPE)
endfunction()

foreach(setting JAXNORM_CUDA JAXNORM_ROCM)
  if(${setting})
    set(ENV{${setting}} ON)
  elseif(DEFINED ${setting})
    set(ENV{${setting}} OFF)
  endif()
endforeach()
ask(vendor machine.py vendor)
string(COMPARE EQUAL ${vendor} cuda JAXNORM_CUDA)
if(JAXNORM_CUDA)
  include(tools/enable_cuda.cmake)
  add_subdirectory(cuda)
elseif(vendor STREQUAL rocm)
  include(tools/enable_hip.cmake)
  add_subdirectory(cuda)
else()
  message(STATUS "jaxnorm: no GPU kernels")
endif()
