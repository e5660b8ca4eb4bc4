# An initial cache (cmake -C) for the pieces of ROCm that install_hip.sh gathers.

cmake_path(SET libraries NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/rocm-libraries)
execute_process(COMMAND g++ -print-libgcc-file-name
                OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND clang++-19 -print-resource-dir
                OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE)

set(ENV{CMAKE_PREFIX_PATH} ${libraries})
set(CMAKE_PREFIX_PATH ${libraries} CACHE PATH "")
set(CMAKE_HIP_COMPILER clang++-19 CACHE STRING "")
set(CMAKE_HIP_FLAGS "--rocm-path=/usr --rocm-device-lib-path=${libraries}/lib/amdgcn/bitcode"
    CACHE STRING "")
set(CLANGRT_BUILTINS ${builtins} CACHE FILEPATH "")
set(HIP_CLANG_INCLUDE_PATH ${resources}/include CACHE PATH "")
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CLANGRT_BUILTINS HIP_CLANG_INCLUDE_PATH CACHE STRING "")
