list(TRANSFORM operations REPLACE "(.+)" "ops/\\1.cu" OUTPUT_VARIABLE operation_sources)
jaxnorm_module(_cuda module.cc core/device.cu engine/column_job.cc engine/row_job.cc
               engine/sum_parts.cu tuning/row_plan.cc tuning/slab_plan.cc ${operation_sources})

list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(
  module.cc PROPERTIES COMPILE_DEFINITIONS JAXNORM_ARCHITECTURES="${architectures}")
target_compile_options(
  _cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
