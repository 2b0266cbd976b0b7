PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin

.PHONY: demo test gpu lint

demo: .venv/installed
	$(BIN)/fmdp compare new-ties --sizes 1620,50000,2654208 --seeds 32 --out runs/demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

gpu: .venv/installed-dev
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[cuda]"
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest --gpu -n 8 tests/llvm_backend
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@
