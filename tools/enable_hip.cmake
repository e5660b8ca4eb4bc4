# Turns the HIP language on. CMake finds an installed ROCm by itself.

if(NOT DEFINED CMAKE_HIP_ARCHITECTURES)
  ask(CMAKE_HIP_ARCHITECTURES machine.py amd_architectures)
endif()
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
enable_language(HIP)
message(STATUS "jaxnorm: ${CMAKE_HIP_COMPILER} for ${CMAKE_HIP_ARCHITECTURES}")
