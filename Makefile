PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH := torch==2.13.0
# The least that pyproject.toml allows, and whatever pip finds today. On Linux both bring PyTorch's CUDA build.
VERSIONS_oldest := 'torch==2.11.*' 'transformers==5.17.*' 'numpy==2.0.*'
VERSIONS_newest := --upgrade torch transformers
# unsloth's own requirements are a GPU's, so it is installed without them, beside those that it needs on a CPU.
UNSLOTH := unsloth==2026.10.9 unsloth_zoo==2026.12.13
UNSLOTH_NEEDS := '$(CPU_TORCH)' transformers==5.17.0 trl==1.15.0 peft==0.22.0 accelerate==1.16.0 datasets==4.8.5
UNSLOTH_NEEDS += bitsandbytes==0.51.0 einops msgspec pillow protobuf psutil sentencepiece structlog tyro
WRITERS := 'mosaicml-streaming==0.13.*' 'megatron-core==0.16.*' brotli catalogue cramjam python-snappy zstd
GRADIENT_TESTS := tests/cuda/test_standin.py tests/kernels tests/models/test_gradients.py tests/models/test_experts.py
GRADIENT_TESTS += tests/training/test_selfcheck.py tests/models/test_families.py::test_a_branching_forest_gives_transformers_gradient
GRADIENT_TESTS += tests/cuda/test_standin_memory.py
GRADIENT_TESTS += tests/models/test_optional_kernels.py
CUDA_MATRIX := tests/cuda/test_standin.py::test_every_pair_of_options_takes_three_steps_with_one_wait_each
LEFT_OUT ?= gpu
SITE_PACKAGES := import site; print(site.getsitepackages()[0])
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

# The tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow test-oldest test-newest lint bench bench-counts bench-data bench-ranks bench-memory bench-tensors bench-overheads
.PHONY: slow-tests-tools test-oldest-matrix test-oldest-rest
.PHONY: test-slow-rest bench-sampling bench-methods bench-published bench-defaults bench-serving bench-drafting bench-tasks bench-episodes bench-forecasts bench-streaming bench-sweeps bench-commands bench-gpu test-gpu wheels build/site

quickstart: .venv/.product
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(BIN)/pytest -n 2 --junitxml=build/reports/quick.xml -m "not slow and not gpu"

test-slow: slow-tests-tools
	$(BIN)/pytest -n 2 --junitxml=build/reports/slow.xml --dist loadgroup -m "slow and not ($(LEFT_OUT))" $(ARGS)

slow-tests-tools: .venv/.dev build/transformers-4/.ready build/openenv/.ready build/writers/.ready

# To save time, CI leaves the slow gradient tests to `test-oldest`, but for one through this PyTorch's compiler.
test-slow-rest: .venv/.dev
	$(MAKE) test-slow ARGS='$(addprefix --deselect=,$(GRADIENT_TESTS))'
	$(BIN)/pytest 'tests/kernels/test_compiled.py::test_compiled_gradients_are_the_eager_ones[lora]'

test-oldest test-newest: test-%: build/%/.ready build/fla/.ready
	build/$*/bin/pytest -n 2 --junitxml=build/reports/$*.xml --dist worksteal -m "not ($(LEFT_OUT))" $(GRADIENT_TESTS) $(ARGS)

# `test-oldest` in two parts. The first is one process with no deadlines, so CI gives it the time that other tests leave idle.
test-oldest-matrix: build/oldest/.ready
	OMP_NUM_THREADS=1 build/oldest/bin/pytest --junitxml=build/reports/matrix.xml -m "not ($(LEFT_OUT))" $(CUDA_MATRIX)

test-oldest-rest:
	$(MAKE) test-oldest ARGS=--deselect=$(CUDA_MATRIX)

# By its path, since the other test files import packages that the wheels leave out.
test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest tests/cuda/test_gpu.py tests/cuda/test_gpu_decoding.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev build/unsloth/.ready
	$(BIN)/python -m bench.speed $(ARGS)

bench-data bench-ranks bench-memory bench-tensors bench-overheads bench-sampling bench-methods bench-published bench-defaults bench-serving bench-drafting bench-tasks bench-episodes bench-forecasts bench-streaming bench-sweeps bench-commands: bench-%: .venv/.dev
	$(BIN)/python -m bench.$* $(ARGS)

bench-counts: build/oldest/.ready
	build/oldest/bin/python -m bench.counts $(ARGS)

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m bench.gpu $(ARGS)

.PHONY: bench-gpu-decoding
bench-gpu-decoding: $(GPU_SETUP)
	$(GPU_PYTHON) -m bench.gpu_decoding $(ARGS)

.PHONY: census
census: .venv/.dev
	$(BIN)/python tools/census.py $(ARGS)

wheels:
	$(PYTHON) tools/wheels.py gather --python $(WHEELS_PYTHON) --machine $(WHEELS_MACHINE)

build/site:
	$(PYTHON) tools/wheels.py install

build/oldest/.ready build/newest/.ready: build/%/.ready: pyproject.toml
	$(PYTHON) -m venv build/$*
	build/$*/bin/pip install -q --no-compile $(VERSIONS_$*) -e '.[gguf,serve,torchao]' peft pytest pytest-xdist
	touch $@

# transformers 5.17 takes fla-core wherever it finds it, even for a CPU's tensors, so only its own test gets it.
build/fla/.ready: pyproject.toml
	$(PYTHON) -m pip install -q --no-compile --no-deps --upgrade --target build/fla 'fla-core==0.6.*' einops
	touch $@

# Exports are to load in the last transformers before 5. Its tokenizers need no PyTorch.
build/transformers-4/.ready:
	$(PYTHON) -m venv build/transformers-4
	build/transformers-4/bin/pip install -q --no-compile 'transformers==4.57.*' jinja2
	touch $@

# OpenEnv brings Gradio and an older MCP. They go in a venv of their own, which sees .venv's packages behind them.
build/openenv/.ready: .venv/.dev
	$(PYTHON) -m venv build/openenv
	$(BIN)/python -c '$(SITE_PACKAGES)' > "$$(build/openenv/bin/python -c '$(SITE_PACKAGES)')/dev.pth"
	build/openenv/bin/pip install -q --no-compile 'openenv==0.10.*'
	touch $@

# MosaicML's and Megatron's own writers and readers, without the cloud clients and the old versions that they ask for.
build/writers/.ready: .venv/.dev
	$(PYTHON) -m venv --without-pip build/writers
	$(BIN)/python -c '$(SITE_PACKAGES)' > "$$(build/writers/bin/python -c '$(SITE_PACKAGES)')/dev.pth"
	build/writers/bin/python -m pip install -q --no-compile --no-deps $(WRITERS)
	touch $@

build/unsloth/.ready:
	$(PYTHON) -m venv build/unsloth
	build/unsloth/bin/pip install -q $(UNSLOTH_NEEDS)
	build/unsloth/bin/pip install -q --no-deps $(UNSLOTH)
	touch $@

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
