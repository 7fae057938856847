MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 8000
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SYSTEM_PACKAGES := cmake g++-aarch64-linux-gnu iproute2 libcurl4 libibverbs1 libnuma1 qemu-user redis-server
NATIVE_SOURCES := $(shell find csrc -type f)

.PHONY: run test test-system chaos lint format constraints

run: .venv/base
	@exec $(BIN)/baton up --model-path "$(MODEL)" --port "$(PORT)"

test: .venv/test
	$(BIN)/pytest -m "not system"

test-system: .venv/test .venv/system
	$(BIN)/pytest -m system

chaos: .venv/test
	$(BIN)/python -m tests.chaos $(CHAOS_FLAGS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/test
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Pins what is installed now. Upgrade in .venv, pass the tests, then run this.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# NIXL goes in without its dependencies, which are a second CUDA variant of itself and PyTorch.
.venv/system: Makefile .venv/test
	dpkg --status $(SYSTEM_PACKAGES) >/dev/null 2>&1 || \
	  { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends $(SYSTEM_PACKAGES); }
	$(INSTALL) mooncake-transfer-engine-non-cuda==0.3.13.post1 ray==2.61.0
	$(INSTALL) --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	@touch $@

.venv/base: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE_SOURCES) | $(BIN)/pip
	@echo "Installing Baton and compiling its kernels..."
	$(INSTALL) --editable .
	@touch $@

.venv/test: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE_SOURCES) | $(BIN)/pip
	$(INSTALL) --editable ".[test]" --config-settings cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	@touch .venv/base $@
