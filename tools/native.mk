# Builds that pip does not make: for AMD's GPUs, for Arm, and under sanitizers.

GPU_SANITIZERS ?= memcheck racecheck initcheck synccheck
CPU_SANITIZERS ?= address,undefined thread
HIP_ARCHITECTURES ?= gfx942
# Between them, these use the vendor's layer and every kind of kernel.
HIP_SAMPLE := vendor/amd ops/cross_entropy_forward ops/add_norm_backward ops/row_moments \
  ops/inner_softmax_backward

# $(call cmake_build,folder,target,options)
cmake_build = export PATH=$(abspath $(BIN)):$$PATH && \
  cmake -S . -B build/$(1) -G Ninja --log-level WARNING -DCMAKE_BUILD_TYPE=Release \
    -DPython_EXECUTABLE=$(abspath $(BIN))/python -DJAXNORM_CUDA=OFF $(3) && \
  cmake --build build/$(1) --target $(2)
# The tests of every plan, which take the kernels of a program of tests/native with --driver.
ENGINE_TESTS = JAX_PLATFORMS=cpu $(PYTEST) tests/native/test_engines.py $(ARGS)

.PHONY: sanitize-gpu sanitize-cpu test-arm compile-rocm compile-rocm-sample

sanitize-gpu: $(VENV)/.installed $(VENV)/.tools
	$(call cmake_build,gpu,driver_cuda,-DJAXNORM_DRIVERS=ON -DJAXNORM_CUDA=ON)
	$(ENGINE_TESTS) -k 'not cpu_splits' $(foreach tool,$(GPU_SANITIZERS),--driver \
	  'compute-sanitizer --error-exitcode 1 --tool $(tool) build/gpu/cuda/driver_cuda')

sanitize-cpu: $(VENV)/.installed $(VENV)/.tools
	for kind in $(CPU_SANITIZERS); do \
	  folder=$${kind%,*} && \
	  $(call cmake_build,$$folder,driver_cpu,-DJAXNORM_DRIVERS=ON -DJAXNORM_SANITIZE=$$kind) && \
	  $(ENGINE_TESTS) --driver build/$$folder/cpu/driver_cpu || exit; \
	done

test-arm: $(VENV)/.installed $(VENV)/.tools
	$(call cmake_build,arm,driver_cpu,-DJAXNORM_DRIVERS=ON \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	$(ENGINE_TESTS) --driver 'qemu-aarch64 build/arm/cpu/driver_cpu'

# With the compiler that tools/install_hip.sh sets up.
rocm_build = $(call cmake_build,rocm,$(1),-C tools/debian_hip.cmake -DJAXNORM_ROCM=ON \
  -DCMAKE_HIP_ARCHITECTURES='$(HIP_ARCHITECTURES)' -Dnanobind_DIR=$$(python -m nanobind --cmake_dir))

compile-rocm: $(VENV)/.test $(VENV)/.tools
	$(call rocm_build,_rocm)
	PYTHONPATH=build/rocm/cuda $(BIN)/python -c "import _rocm"  # No symbol is missing.

# To Ninja, `source^` is the object that is compiled from that source.
compile-rocm-sample: $(VENV)/.test $(VENV)/.tools
	$(call rocm_build,$(HIP_SAMPLE:%='$(CURDIR)/cuda/%.cu^'))
