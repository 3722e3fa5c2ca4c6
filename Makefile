# Every target does its own set-up, in .venv. `make test TORCH=torch==2.11.0` chooses the torch of a new one.
PYTHON ?= python3
TORCH ?= torch>=2.10
VLLM ?= vllm
ARGS ?=

export PATH := $(CURDIR)/.venv/bin:$(PATH)
RUN := .venv/bin/python
SANITIZED := $(RUN) -m pytest -q -m gpu tests/kernels/test_hazards.py tests/kernels/test_decoder.py \
	-k 'hazards or bf16 and (attention and not 34 or 264-heads or 5120-dense or silu-heads or rotation)'

.PHONY: demo test test-vllm build lint sanitize clean

demo: build
	$(RUN) -m evals.demo $(ARGS)

test: build
	$(RUN) -m pytest -q $(ARGS)

# vLLM pins its own torch, so it gets an environment apart. On a GPU, run `make build` first.
test-vllm:
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --upgrade "$(VLLM)" "setuptools>=77" wheel hypothesis peft pytest pytest-timeout
	QLINEAR_ARCHS=none .venv-vllm/bin/pip install --quiet --no-build-isolation --editable ".[vllm]"
	PATH=$(CURDIR)/.venv-vllm/bin:$$PATH python -m pytest -q tests/serving $(ARGS)

# Compiles only what changed. The log holds the register report that .ci/run checks.
build: .venv/ready
	@mkdir -p build
	@echo "Building (a few minutes the first time, with nvcc); the log is build/kernels.log"
	@$(RUN) setup.py build_ext --inplace > build/kernels.log 2>&1 || { tail -n 40 build/kernels.log; exit 1; }
	@grep '^qlinear:' build/kernels.log || true

lint: .venv/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	.venv/bin/lint-imports
	find csrc -type f | xargs .venv/bin/clang-format --dry-run --Werror

# Without torch's caching allocator, memcheck sees the true bounds of every tensor.
sanitize: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=qlinear --tool memcheck $(SANITIZED)
	compute-sanitizer --error-exitcode 1 --kernel-name kns=qlinear --tool racecheck $(SANITIZED)

clean:
	rm -rf build dist *.egg-info qlinear/kernels/*.so

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet "$(TORCH)" "setuptools>=77" wheel ninja numpy
	$(RUN) -m pip install --quiet --no-deps nvidia-cutlass==4.2.0.0
	QLINEAR_ARCHS=none $(RUN) -m pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@
