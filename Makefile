PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
CLIENTS := .venv-clients
TRAINERS := .venv-trainers
ARM := $(CURDIR)/.venv-arm
ARM_PIP = $(BIN)/pip install --no-compile --target "$(ARM)/lib/python3.11/site-packages" $(call wheels_for,3.11,aarch64)
# For gpu-wheels: what an image with PyTorch and transformers usually lacks.
PACKAGES = gguf llguidance msgspec pyzmq
FOR_PYTHON = 3.12
FOR_MACHINE = x86_64

# On Linux, PyPI's torch brings gigabytes of CUDA libraries, which only a machine with NVIDIA's driver can use.
# A pip that has been given its own sources is left to them.
TORCH_INDEX ?= $(shell [ "$$(uname)" = Linux ] && [ ! -e /dev/nvidiactl ] && ! command -v nvidia-smi >/dev/null \
	&& ! $(BIN)/pip config list | grep -qE 'index|find-links' && echo https://download.pytorch.org/whl/cpu)
TRY_TORCH_INDEX = $(BIN)/pip install --no-deps --retries 1 --index-url $(TORCH_INDEX) -c constraints.txt torch \
	|| echo "That index did not give torch, so it comes from the usual one."

# pip's options for another Python and processor. It matches the version of glibc exactly.
wheels_for = --only-binary :all: --python-version $(1) $(foreach glibc,17 26 27 28 31 34,--platform manylinux_2_$(glibc)_$(2))

.PHONY: install serve test test-page test-models test-groups test-clients test-sdks test-trainers test-gpu gpu-wheels test-arm lint

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(if $(TORCH_INDEX),$(TRY_TORCH_INDEX))
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

$(CLIENTS)/installed: tests/clients/requirements.txt constraints.txt
	$(PYTHON) -m venv --clear $(CLIENTS)
	$(CLIENTS)/bin/pip install -c constraints.txt -r tests/clients/requirements.txt
	$(CLIENTS)/bin/pip install --no-deps sglang==1.0.1
	touch $@

$(TRAINERS)/installed: tests/clients/trainers/requirements.txt constraints.txt
	$(PYTHON) -m venv --clear $(TRAINERS)
	$(TRAINERS)/bin/pip install -c constraints.txt -r tests/clients/trainers/requirements.txt
	$(TRAINERS)/bin/pip install --no-deps -e .
	touch $@

# It needs micromamba, and Debian's qemu-user-static and libc6-arm64-cross. That torch has no CUDA on ARM.
# With -0, sys.executable names the script, so that Python can start another.
.venv-arm/installed: | .venv/installed
	micromamba create --yes --prefix "$(ARM)" --platform linux-aarch64 --channel conda-forge --no-pyc python=3.11 libstdcxx libgomp
	$(ARM_PIP) --no-deps torch==2.9.1
	$(ARM_PIP) gguf llguidance msgspec numba psutil pytest pyzmq regex safetensors sympy 'tokenizers<1'
	printf '#!/bin/sh\nexec qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$$0" "$${0%%/*}/python3.11" "$$@"\n' > "$(ARM)/bin/emulated"
	chmod +x "$(ARM)/bin/emulated"
	touch $@

serve: .venv/installed
	$(BIN)/logitline serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-page: .venv/installed-dev
	$(BIN)/pytest tests/e2e/page/firefox.py $(ARGS)
	$(BIN)/pytest tests/e2e/page/test_*.py tests/e2e/page/changes.py $(ARGS)

test-models: .venv/installed-dev
	$(BIN)/pytest tests/e2e/real_weights.py tests/e2e/real_gguf.py tests/e2e/real_scoring.py tests/worker/models/real_adapters.py tests/worker/backends/instruction_sets.py \
		tests/worker/backends/cuda/families.py tests/worker/backends/cuda/architectures.py --capture no $(ARGS)

test-groups: .venv/installed-dev
	$(BIN)/pytest tests/worker/backends/group/every_family.py tests/worker/backends/cuda/ranks.py tests/e2e/real_groups.py $(ARGS)

test-clients: test-sdks test-trainers

test-sdks: .venv/installed $(CLIENTS)/installed
	$(CLIENTS)/bin/pytest tests/clients --ignore tests/clients/trainers $(ARGS)

test-trainers: .venv/installed $(TRAINERS)/installed
	$(TRAINERS)/bin/pytest tests/clients/trainers $(ARGS)

# With INTERPRETER, nothing is downloaded or set up: see docs/cuda.md.
test-gpu: $(if $(INTERPRETER),,.venv/installed-dev)
	$(or $(INTERPRETER),$(BIN)/python) benchmarks/gpu/check.py $(if $(WHEELS),--wheels "$(WHEELS)") $(ARGS) $(PARTS)

gpu-wheels:
	$(PYTHON) -m pip download --no-deps $(call wheels_for,$(FOR_PYTHON),$(FOR_MACHINE)) --dest "$(or $(WHEELS),build/wheels)" $(PACKAGES)

test-arm: .venv/installed-dev .venv-arm/installed
	ARM_PYTHON="$(ARM)/bin/emulated" $(BIN)/pytest tests/worker/backends/arm.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
