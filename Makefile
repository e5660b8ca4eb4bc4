# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

NATIVE := $(shell find common cpu cuda tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml $(wildcard CMakeLists.txt */CMakeLists.txt tools/*.*)
# The checkout's Python runs on the installed kernels, so editing it builds nothing.
export PYTHONPATH := $(CURDIR)

.PHONY: demo test benchmark docs lint format clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 12 $(ARGS)

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.installed $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf $(VENV) build benchmark-results site

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.installed: $(VENV)/.created $(NATIVE) $(BUILD_FILES)
	@echo "Building jaxnorm. The first time takes a few minutes."
	$(BIN)/pip install --quiet --group test . "$$($(BIN)/python tools/cuda_setup.py --jax)"
	@touch $@

$(VENV)/.linters: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --group lint
	@touch $@

$(VENV)/.docs: $(VENV)/.created pyproject.toml
	$(BIN)/pip install --quiet --group docs
	@touch $@
