PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH := torch==2.13.0
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64

# Once `make wheels` has run, the GPU targets take the machine's own Python and PyTorch, and need no network.
ifeq ($(wildcard build/wheels/*.whl),)
GPU_SETUP := .venv/.dev
GPU_PYTHON := $(BIN)/python
else
GPU_SETUP := build/site
GPU_PYTHON := PYTHONPATH="$(CURDIR)/src:$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
endif

.PHONY: quickstart test test-slow lint bench bench-data bench-ranks bench-memory bench-overheads
.PHONY: bench-gpu test-gpu wheels build/site

quickstart: .venv/.product
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(BIN)/pytest -n 2 -m "not slow and not gpu"

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not gpu"

# By its path, since the other test files import packages that the wheels leave out.
test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest tests/test_gpu.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench.speed $(ARGS)

bench-data bench-ranks bench-memory bench-overheads: bench-%: .venv/.dev
	$(BIN)/python -m bench.$* $(ARGS)

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m bench.gpu $(ARGS)

wheels:
	$(PYTHON) tools/wheels.py gather --python $(WHEELS_PYTHON) --machine $(WHEELS_MACHINE)

build/site:
	$(PYTHON) tools/wheels.py install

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
