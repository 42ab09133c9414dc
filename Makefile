PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: test test-full test-slow test-cuda-kernels test-cuda lint demo

test: lint
	$(PYTEST) -m "not slow"

test-full: test test-slow

# Compilations, new processes and long simulations.
test-slow: .venv/installed
	$(PYTEST) -m slow

# The kernels that a GPU would run, in Triton's interpreter. It needs no GPU, but the pinned torch.
test-cuda-kernels: .venv/triton/installed
	PYTHONPATH=.venv/triton TRITON_INTERPRET=1 $(PYTEST) tests/cuda_kernels

# For a machine with a GPU, and a build of torch for it.
test-cuda: .venv/installed
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device')"
	$(PYTEST) -m cuda; tests=$$?; $(BIN)/python -m benchmarks.cuda && exit $$tests

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	$(BIN)/python examples/train_market_maker.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

# In a folder of its own, so that the other tests see torch as a user without a GPU does.
.venv/triton/installed: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton $$(grep -o 'triton==[0-9.]*' pyproject.toml)
	touch $@
