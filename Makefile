PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/anabranch

# Three environments: `make test` and `make demo` must work where PyTorch and compilers are absent,
# and the third has two GPUs, by way of tests/cuda_standin.
VENV := .venv
ORACLE := .venv-oracle
CUDA := .venv-cuda
export ANABRANCH_MODELS ?= $(CACHE)/models

# A strict editable install links each source file, so it is redone when the list changes.
SOURCES := $(shell find api devices futures engine -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
EDITABLE := --quiet --config-settings editable_mode=strict --editable

STANDIN := $(shell find tests/cuda_standin -type f -not -name 'test_*' -not -name '*.md' -not -name '*.pyc')
ON_STANDIN := $(CUDA)/bin/python -m pytest -q --timeout 900

.PHONY: demo test stress lint examples wheel-check oracle models bench gpu clean
.PHONY: test-cuda cuda-operators cuda-only cuda-shared setup setup-oracle setup-cuda

demo: setup
	$(VENV)/bin/python examples/digits.py

test: setup
	$(VENV)/bin/python -m pytest -q --ignore tests/oracle

stress: setup
	ANABRANCH_STRESS=long $(VENV)/bin/python -m pytest -q tests/stress tests/streams

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports

examples: setup
	set -e; for example in examples/*.py; do echo "== $$example"; $(VENV)/bin/python $$example; done

wheel-check: setup
	$(VENV)/bin/python tools/check_install.py

models: setup-oracle
	$(ORACLE)/bin/python -m tools.export_models --keep $(ANABRANCH_MODELS) $(MODELS)

oracle: setup models
	$(ORACLE)/bin/python -m pytest -q tests/oracle

# Two parts at a time, since most of the time goes into compiling kernels.
test-cuda: setup-cuda
	$(CUDA)/bin/python -m tools.export_models --keep $(ANABRANCH_MODELS) minilm
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory cuda-operators cuda-only cuda-shared

cuda-operators: setup-cuda
	$(ON_STANDIN) tests/oracle/test_aten_operators.py

cuda-only: setup-cuda
	$(ON_STANDIN) tests/cuda_standin tests/gpu

cuda-shared: setup-cuda
	$(ON_STANDIN) -k 'cuda or gpu' --ignore tests/oracle/test_aten_operators.py \
		--ignore tests/cuda_standin --ignore tests/gpu

bench: MODELS := minilm vit whisper distilgpt2 resnet50
bench: models
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(ORACLE)/bin/python -m benchmarks $(ONLY)

gpu:
	PYTHON=$(PYTHON) tools/gpu_check.sh

setup: $(VENV)/installed-$(SOURCES)
setup-oracle: $(ORACLE)/installed-$(SOURCES)
setup-cuda: $(CUDA)/standin-built

$(VENV)/installed-$(SOURCES): EXTRAS := test,lint
$(ORACLE)/installed-$(SOURCES) $(CUDA)/installed-$(SOURCES): EXTRAS := test,oracle

$(CUDA)/standin-built: $(STANDIN) | $(CUDA)/installed-$(SOURCES)
	tests/cuda_standin/build $(CUDA) $(CACHE)/cuda-standin
	touch $@

# pip makes bytecode for all but editable packages. Where Python may not write any, each process
# that a test or benchmark starts would compile the source again.
%/installed-$(SOURCES): pyproject.toml
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install $(EDITABLE) '.[$(EXTRAS)]'
	$*/bin/python -m compileall -q build/__editable__.*
	rm -f $*/installed-*
	touch $@

clean:
	rm -rf $(VENV) $(ORACLE) $(CUDA) build dist *.egg-info
