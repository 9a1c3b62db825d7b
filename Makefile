PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH := torch==2.13.0

.PHONY: quickstart test test-slow lint bench bench-data bench-ranks bench-memory bench-overheads bench-gpu test-gpu

quickstart: .venv/.product
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(BIN)/pytest -n 2 -m "not slow and not gpu"

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not gpu"

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench.speed $(ARGS)

bench-data bench-ranks bench-memory bench-overheads bench-gpu: bench-%: .venv/.dev
	$(BIN)/python -m bench.$* $(ARGS)

# Without a GPU, a bare `torch` would bring gigabytes of CUDA. pip prefers this release's CPU build wherever it sees one.
.venv/.torch:
	$(PYTHON) -m venv .venv
	nvidia-smi >/dev/null 2>&1 || rocm-smi >/dev/null 2>&1 || $(BIN)/pip install -q '$(CPU_TORCH)'
	touch $@

.venv/.product: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
