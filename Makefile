PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BINDINGS := .venv-bindings
UV ?= .venv-uv/bin/uv

.PHONY: demo test quick lint gpu-check bindings-check install-check image-check arm-check

demo: $(VENV)/.has-core
	$(BIN)/dropnet tag examples/people -m pedestrian
	$(BIN)/dropnet tag examples/faces -m face

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest

quick: $(VENV)/.has-dev
	$(BIN)/python -m pytest -m "not slow"

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Uses the libraries that are there, and no network. WHEELS names a folder of wheels to add.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	@added=$$(mktemp -d) && trap 'rm -rf "$$added"' EXIT && \
	$(if $(WHEELS),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps \
		--target "$$added" "$(WHEELS)"/*.whl &&) \
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/tests/gpu:$$added$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(GPU_PYTHON) -m pytest tests/gpu --confcutdir tests/gpu -p gpu_report -v -rA

# Holds our calls and configs to NVIDIA's own packages. They exist for Linux, up to Python 3.12.
bindings-check: $(BINDINGS)/.complete
	$(BIN)/python -m pytest tests/runners/test_bindings.py tests/export/nvidia/test_triton*.py
	PYTHONPATH=$(BINDINGS)/cuda-12 $(BIN)/python -m pytest tests/runners/test_bindings.py -k cuda

$(BINDINGS)/.complete: FETCH = $(BIN)/python -m pip install --quiet --no-deps --upgrade --target
$(BINDINGS)/.complete: Makefile | $(VENV)/.has-dev
	$(FETCH) $(BINDINGS)/tensorrt-10.3 'tensorrt-cu12-bindings==10.3.*'
	$(FETCH) $(BINDINGS)/tensorrt-10.13 'tensorrt-cu12-bindings==10.13.*'
	$(FETCH) $(BINDINGS)/tensorrt-11 'tensorrt-cu12-bindings==11.*'
	$(FETCH) $(BINDINGS)/cuda-12 'cuda-bindings==12.*'
	$(FETCH) $(BINDINGS)/triton tritonclient
	$(FETCH) $(BINDINGS)/pytriton 'nvidia-pytriton==0.7.*' 'numpy<2'
	@touch $@

# Installs the core and each extra as a user would. It needs the package index and both Pythons.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
install-check: $(VENV)/.has-dev | $(UV)
	UV="$(abspath $(UV))" OLDEST_PYTHON="$(OLDEST_PYTHON)" NEWEST_PYTHON="$(NEWEST_PYTHON)" \
	$(BIN)/python -m pytest -v tests/system/install/check.py

# Builds the CPU images and a bento's, and serves from each. Buildah needs root and mmdebstrap, and
# builds on a stand-in base. With ENGINE=docker, the base comes from Docker Hub.
ENGINE ?= buildah
image-check: $(VENV)/.has-dev
	ENGINE="$(ENGINE)" $(BIN)/python -m pytest -v -rA tests/system/image/check.py

# Emulates a Cortex-A76 and a Cortex-A72. It needs mmdebstrap, qemu-user and the network.
arm-check: $(VENV)/.has-dev
	$(BIN)/python -m pytest -v -rA tests/system/arm/check.py

.venv-uv/bin/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target .venv-uv 'uv>=0.14'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@
