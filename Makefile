MODEL ?= ibm-granite/granite-4.0-350m
PORT ?= 8000
PYTHON ?= python3
# For two cores. Many tests wait for a timeout, and the long system tests run only in spare time.
TEST_JOBS ?= 3
FAST_JOBS ?= 2
SYSTEM_JOBS ?= 4
# Packages that the machine with the GPU has, and that `make gpu-wheels` leaves out.
GPU_HAS ?= numpy
# REHEARSE=1 runs the parts of `make gpu-check` on the CPU.
REHEARSE ?=

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
SYSTEM_PACKAGES := ccache chromium chromium-driver cmake g++-aarch64-linux-gnu iproute2 libcurl4 libibverbs1 libnuma1 qemu-user redis-server systemd
NATIVE_SOURCES := $(shell find csrc -type f)
# A module's tests share servers, so they stay in one process. tests/conftest.py sets the modules' order.
# pytest keeps the modules whose assertions it has rewritten only where Python may save bytecode.
PYTEST_PARALLEL := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadfile --no-loadscope-reorder

WHEELS := .wheels
GPU_BIN := .venv-gpu/bin
GPU_TOOLS := scikit-build-core nanobind hypothesis psutil pytest pytest-timeout pytest-xdist transformers
GPU_PLATFORMS := manylinux2014_x86_64 $(foreach glibc,17 24 26 27 28 31 34,manylinux_2_$(glibc)_x86_64)
GPU_INSTALL = $(GPU_BIN)/python $(wildcard $(WHEELS)/pip-*.whl)/pip install --quiet --no-index --find-links $(WHEELS)
GPU_PARTS := $(addprefix gpu-check-,answer speed kernels serving families threads)
GPU_PYTEST := BATON_REHEARSE_GPU=$(REHEARSE) $(GPU_BIN)/python -m pytest -q -m "not system"
GPU_KERNEL_TESTS := tests/backends/kernels tests/backends/test_graphs.py --ignore tests/backends/kernels/test_compile.py
GPU_SERVING_TESTS := tests/gpu/test_admin.py tests/gpu/test_staged.py tests/transport/test_device.py tests/transport/test_contract.py
MOST_CARRIED_MIB := 64

.PHONY: run wheel test test-fast test-system bytecode chaos gpu-wheels gpu-check $(GPU_PARTS) gpu-present lint format flags golden constraints

run: .venv/base
	@exec $(BIN)/baton up --model-path "$(MODEL)" --port "$(PORT)"

# auditwheel checks the libraries that the kernels need, and tags the wheel with the oldest glibc that has them.
wheel: .venv/wheel
	rm -rf build/wheel dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test: .venv/test bytecode
	$(PYTEST_PARALLEL) --numprocesses $(TEST_JOBS) -m "not system"

test-fast: .venv/test bytecode
	$(PYTEST_PARALLEL) --numprocesses $(FAST_JOBS) -m "fast and not slow and not system"

test-system: .venv/test .venv/system bytecode
	$(PYTEST_PARALLEL) --numprocesses $(SYSTEM_JOBS) -m system

# Tests start hundreds of servers. Where Python is told to save no bytecode, each would compile the source again.
bytecode: .venv/test
	@$(BIN)/python -m compileall -q src

chaos: .venv/test
	$(BIN)/python -m tests.chaos $(CHAOS_FLAGS)

gpu-wheels: | $(BIN)/pip
	rm -rf $(WHEELS) && mkdir $(WHEELS)
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
	  > $(WHEELS)/requirements.txt
	$(BIN)/pip download --quiet --constraint constraints.txt --dest $(WHEELS) --only-binary :all: --python-version 3.12 \
	  $(addprefix --platform ,$(GPU_PLATFORMS)) --requirement $(WHEELS)/requirements.txt pip $(GPU_TOOLS)
	@for name in $(subst -,_,$(GPU_HAS)); do find $(WHEELS) -iname "$$name-*.whl" ! -name 'pip-*' -delete; done
	@size=$$({ git ls-files; ls $(WHEELS)/*; } | xargs cat | wc -c); \
	echo "the tree and its wheels take $$((size >> 20)) MiB, of at most $(MOST_CARRIED_MIB)"; [ $$((size >> 20)) -lt $(MOST_CARRIED_MIB) ]

# A GPU may be at hand only briefly, so a failure does not stop the parts after it.
gpu-check: gpu-present .venv-gpu/installed
	@$(MAKE) --keep-going --jobs 1 $(GPU_PARTS)

$(filter-out gpu-check-threads,$(GPU_PARTS)): gpu-present
$(GPU_PARTS): .venv-gpu/installed

gpu-check-answer:
	$(GPU_PYTEST) tests/gpu/test_split.py::test_the_first_answer

gpu-check-speed:
	$(GPU_BIN)/python -m benchmarks.gpu $(if $(REHEARSE),--rehearse)

gpu-check-kernels:
	$(GPU_PYTEST) --numprocesses auto --maxprocesses 12 $(GPU_KERNEL_TESTS)

gpu-check-serving:
	$(GPU_PYTEST) --numprocesses auto --maxprocesses 4 --dist loadfile $(GPU_SERVING_TESTS)

gpu-check-families:
	$(GPU_PYTEST) tests/gpu/test_split.py::test_every_family

gpu-check-threads:
	$(GPU_BIN)/python -m benchmarks.scaling

gpu-present:
	@[ -n "$(REHEARSE)" ] || $(PYTHON) -c 'import sys, torch, triton; sys.exit(not torch.cuda.is_available())' 2>/dev/null || \
	  { echo "$(PYTHON) has no PyTorch and Triton that see a GPU; check nvidia-smi, or name another with PYTHON="; exit 1; }

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/test
	$(BIN)/ruff check --fix --quiet . || true
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

flags: .venv/base
	$(BIN)/python -m tests.flag_reference

golden: .venv/test
	$(BIN)/python -m tests.golden.rewrite

# Pins what is installed now. Upgrade in .venv, pass the tests, then run this.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/wheel: | $(BIN)/pip
	$(INSTALL) auditwheel patchelf
	@touch $@

# Prometheus is unpacked and not installed, since its package would start a server on every address.
# Newer systems have its promtool in a second package.
# NIXL goes in without its dependencies, which are a second CUDA variant of itself and PyTorch.
.venv/system: Makefile .venv/test
	dpkg --status $(SYSTEM_PACKAGES) >/dev/null 2>&1 || \
	  { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends $(SYSTEM_PACKAGES); }
	rm -rf .venv/prometheus && mkdir .venv/prometheus && cd .venv/prometheus && \
	  { apt-get download -qq prometheus || { $(SUDO) apt-get update -qq && apt-get download -qq prometheus; }; } && \
	  { ! apt-cache show promtool >/dev/null 2>&1 || apt-get download -qq promtool; } && \
	  for package in *.deb; do dpkg --extract $$package .; done
	$(INSTALL) pipx uv
	$(INSTALL) mooncake-transfer-engine-non-cuda==0.3.13.post1 ray==2.61.0
	$(INSTALL) langchain langchain-anthropic langchain-openai openai-agents "pydantic-ai-slim[anthropic,openai]"
	$(INSTALL) --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	@touch $@

# $(PYTHON) may itself be a virtual environment, whose packages --system-site-packages would not reach.
# CMake looks for nanobind only in .venv-gpu, and pip puts none there if $(PYTHON) has one.
.venv-gpu/installed: pyproject.toml CMakeLists.txt $(NATIVE_SOURCES)
	@test -d $(WHEELS) || { echo "there is no $(WHEELS); run make gpu-wheels where there is a network, and copy it here"; exit 1; }
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	$(PYTHON) -c 'import sys; print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")' \
	  > "$$($(GPU_BIN)/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
	$(GPU_INSTALL) "scikit-build-core>=0.11" "nanobind>=3.1" "transformers>=5" $(GPU_TOOLS)
	$(GPU_INSTALL) --no-build-isolation --editable . \
	  --config-settings cmake.define.nanobind_DIR="$$($(GPU_BIN)/python -m nanobind --cmake_dir)"
	@touch $@

.venv/base: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE_SOURCES) | $(BIN)/pip
	@echo "Installing Baton and compiling its kernels..."
	$(INSTALL) --editable .
	@touch $@

.venv/test: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE_SOURCES) | $(BIN)/pip
	$(INSTALL) --editable ".[test]" --config-settings cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	@touch .venv/base $@
