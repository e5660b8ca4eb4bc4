list(TRANSFORM operations REPLACE "(.+)" "ops/\\1.cu" OUTPUT_VARIABLE device_sources)
list(APPEND device_sources ops/row_moments.cu ops/row_moments_backward.cu core/sum_parts.cu)

# The kernels and their launches for one vendor, and the module that hands them to Python.
function(add_gpu_backend name language runtime)
  add_library(jaxnorm${name} OBJECT ${device_sources} ${runtime} core/device.cc
              columns/launch.cc rows/launch.cc tuning/column_plan.cc tuning/row_plan.cc
              tuning/row_schedule.cc tuning/row_tiling.cc tuning/tuning.cc)
  set_source_files_properties(${device_sources} ${runtime} PROPERTIES LANGUAGE ${language})
  jaxnorm_module(${name} jaxnorm${name})
  list(JOIN CMAKE_${language}_ARCHITECTURES " " architectures)
  set_source_files_properties(module.cc PROPERTIES COMPILE_DEFINITIONS
                              "JAXNORM_MODULE=${name};JAXNORM_ARCHITECTURES=\"${architectures}\"")
endfunction()

if(JAXNORM_CUDA)
  add_gpu_backend(_cuda CUDA vendor/nvidia.cu)
  target_include_directories(jaxnorm_cuda SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(jaxnorm_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
else()
  add_gpu_backend(_rocm HIP vendor/amd.cu)
endif()
