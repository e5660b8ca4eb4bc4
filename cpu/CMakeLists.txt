jaxnorm_module(_cpu module.cc core/isa.cc core/threads.cc engine/column_job.cc engine/row_job.cc
               engine/sum_parts.cc)

list(TRANSFORM operations REPLACE "(.+)" "ops/\\1.cc" OUTPUT_VARIABLE vector_sources)
list(APPEND vector_sources core/convert.cc core/random.cc)

# The kernels, compiled for one instruction set. core/isa.cc checks for the same extensions.
function(add_build isa)
  add_library(jaxnorm_${isa} OBJECT ${vector_sources})
  target_compile_definitions(jaxnorm_${isa} PRIVATE JAXNORM_ISA=${isa})
  target_compile_options(jaxnorm_${isa} PRIVATE -O2 -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_cpu PRIVATE jaxnorm_${isa})
endfunction()

add_build(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_build(avx2 ${avx2})
  add_build(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
