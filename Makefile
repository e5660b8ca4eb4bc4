# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A requirement for pip, such as jax==0.10.2. The default is the newest that suits the machine.
JAX ?= $$($(BIN)/python tools/machine.py jax)

NATIVE := $(shell find common cpu cuda tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml $(wildcard CMakeLists.txt */CMakeLists.txt tools/*.cmake tools/*.py)
# The checkout's Python runs on the installed kernels, so editing it builds nothing.
export PYTHONPATH := $(CURDIR)

PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal

.PHONY: demo test test-all test-third-party benchmark docs lint format wheel clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Every kernel and transformation, on a sample of the sizes, types and options.
test: $(VENV)/.installed
	$(PYTEST) -m 'not exhaustive' $(ARGS)

test-all: $(VENV)/.installed
	$(PYTEST) $(ARGS)

# `fuse` on the models of Transformers, Diffusers and Keras.
# pytest must not load plugins by itself: their libraries hide the package that one belongs to.
test-third-party: $(VENV)/.installed $(VENV)/.third-party
	PYTHONPATH=$(CURDIR):$(VENV)/third-party PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(PYTEST) -p xdist.plugin tests/fuse/third_party.py $(ARGS)

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Into dist/: the source distribution, and from it a wheel for every NVIDIA generation.
wheel: $(VENV)/.tools
	rm -rf dist build/wheel
	JAXNORM_CUDA=ON CUDAARCHS='75-real;80-real;90-real;100-real;120' \
	  $(BIN)/python -m build --outdir build/wheel
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist/

clean:
	rm -rf $(VENV) build dist benchmark-results site

include tools/native.mk

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

# The tests are how an AMD card is tried, so this build looks for one.
$(VENV)/.test $(VENV)/.installed: export JAXNORM_ROCM ?= AUTO
$(VENV)/.test: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --group test "$(JAX)"
	@touch $@

$(VENV)/.installed: $(VENV)/.test $(NATIVE) $(BUILD_FILES)
	@echo "Building jaxnorm. The first time takes a few minutes."
	$(BIN)/pip install --quiet .
	@touch $@

# In a folder of their own: Transformers 4 needs an older tokenizers than the examples do.
# The folder comes first on the path, so it must not hide the packages that jax was installed with.
$(VENV)/.third-party: $(VENV)/.created pyproject.toml
	rm -rf $(VENV)/third-party
	$(BIN)/pip install --quiet --no-compile --target $(VENV)/third-party --group third-party
	rm -rf $(VENV)/third-party/numpy* $(VENV)/third-party/ml_dtypes*
	@touch $@

# Each is a dependency group of pyproject.toml.
$(addprefix $(VENV)/., docs lint tools): $(VENV)/.%: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --group $*
	@touch $@
