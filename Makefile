PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
CLIENTS := .venv-clients
TRAINERS := .venv-trainers

.PHONY: install serve test test-models test-clients test-sdks test-trainers test-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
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

serve: .venv/installed
	$(BIN)/logitline serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-models: .venv/installed-dev
	$(BIN)/pytest tests/e2e/real_weights.py tests/e2e/real_gguf.py tests/worker/models/real_adapters.py tests/worker/backends/instruction_sets.py --capture no $(ARGS)

test-clients: test-sdks test-trainers

test-sdks: .venv/installed $(CLIENTS)/installed
	$(CLIENTS)/bin/pytest tests/clients --ignore tests/clients/trainers $(ARGS)

test-trainers: .venv/installed $(TRAINERS)/installed
	$(TRAINERS)/bin/pytest tests/clients/trainers $(ARGS)

test-gpu: export TRITON_INTERPRET = 0
test-gpu: .venv/installed-dev
	$(BIN)/pytest tests/worker/backends/cuda --ignore tests/worker/backends/cuda/test_compilation.py
	$(BIN)/python -m benchmarks.gpu.speed $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
