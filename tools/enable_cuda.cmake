# Turns the CUDA language on, from what cuda_setup.py found and left in `cuda_setup`.

if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  string(JSON nvcc GET "${cuda_setup}" nvcc)
  if(NOT nvcc)
    message(FATAL_ERROR "No nvcc was found. Install CUDA 12 or later, or set JAXNORM_CUDA=OFF.")
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()

# PyPI's toolkit keeps its libraries where nvcc does not look.
string(JSON cuda_libraries GET "${cuda_setup}" libraries)
if(cuda_libraries)
  string(APPEND CMAKE_CUDA_FLAGS " -L${cuda_libraries}")
  link_directories(${cuda_libraries})
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  string(JSON CMAKE_CUDA_ARCHITECTURES GET "${cuda_setup}" architectures)
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the module loads on a machine with no driver.
enable_language(CUDA)
message(STATUS "jaxnorm: ${CMAKE_CUDA_COMPILER} for ${CMAKE_CUDA_ARCHITECTURES}")
