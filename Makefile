PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/anabranch

# The demo's environment has no extras, and `make test` must work where PyTorch and compilers are
# absent. The last has two GPUs, by way of tests/cuda_standin.
DEMO := .venv-demo
VENV := .venv
ORACLE := .venv-oracle
CUDA := .venv-cuda
export ANABRANCH_MODELS ?= $(CACHE)/models

# A strict editable install links each source file, so it is redone when the list changes.
SOURCES := $(shell find api devices futures engine -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
EDITABLE := --quiet --config-settings editable_mode=strict --editable

STANDIN := $(shell find tests/cuda_standin -type f -not -name 'test_*' -not -name '*.md' -not -name '*.pyc')
ON_STANDIN := $(CUDA)/bin/python -m pytest -q --timeout 900
# Without them most CUDA tests would skip, and the rest pass.
HAS_TWO_GPUS := import anabranch, cuda_standin; assert anabranch.available_devices()[1:] == ["cuda:0", "cuda:1"]
TWO_AT_A_TIME := --jobs 2 --keep-going --output-sync --no-print-directory

# The heart, less the tests that take seconds each, and some tests of every other package.
QUICK_HEART := tests/futures tests/devices tests/engine/runtime tests/engine/ordering \
	--ignore tests/engine/runtime/test_exit.py \
	--ignore tests/engine/runtime/test_process.py \
	-k 'not (thousand or million or dropped_unfinished or never_starve)'
QUICK_OTHERS := tests/test_public_api.py tests/test_packaging.py $(addprefix tests/engine/, \
	cluster/test_package.py collectives/test_endings.py test_executor.py test_groups.py \
	compiler/test_input_types.py compiler/test_memory_limit.py control \
	frontends/test_load.py frontends/pt2/test_programs.py frontends/text/test_torchscript.py \
	frontends/tracing/test_tracing.py ir/test_editing.py jit/test_python.py kernels/test_polling.py \
	ops/test_aten.py passes/test_passes.py pipelines/test_pipeline_on_devices.py \
	profiling/test_recording.py programs/test_programs.py serving/test_batcher.py \
	threads/test_parallel.py)

# These take longest, so each is a part of its own, and they start in this order.
STRESS_FILES := scheduler_interleavings soak chaos future_interleavings
STRESS_PARTS := $(addprefix stress-,$(STRESS_FILES))
LONG_FORM := ANABRANCH_STRESS=long $(VENV)/bin/python -m pytest -q

.PHONY: demo quick quick-heart quick-others test stress stress-others $(STRESS_PARTS)
.PHONY: lint examples wheel-check oracle models bench gpu clean
.PHONY: test-cuda cuda-operators cuda-only cuda-shared setup setup-oracle setup-cuda

demo: $(DEMO)/installed-$(SOURCES)
	$(DEMO)/bin/python examples/digits.py

quick: setup
	$(MAKE) $(TWO_AT_A_TIME) quick-heart quick-others

quick-heart: setup
	$(VENV)/bin/python -m pytest -q $(QUICK_HEART)

quick-others: setup
	$(VENV)/bin/python -m pytest -q $(QUICK_OTHERS)

test: setup
	$(VENV)/bin/python -m pytest -q --ignore tests/oracle

stress: setup
	$(MAKE) $(TWO_AT_A_TIME) $(STRESS_PARTS) stress-others

$(STRESS_PARTS): stress-%: setup
	$(LONG_FORM) tests/stress/test_$*.py

stress-others: setup
	$(LONG_FORM) tests/stress tests/streams $(STRESS_FILES:%=--ignore tests/stress/test_%.py)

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
	$(ORACLE)/bin/python -m pytest -q tests/oracle $(ORACLE_OPTIONS)

# Two parts at a time, since most of the time goes into compiling kernels.
test-cuda: setup-cuda
	$(CUDA)/bin/python -c '$(HAS_TWO_GPUS)'
	$(CUDA)/bin/python -m tools.export_models --keep $(ANABRANCH_MODELS) minilm
	$(MAKE) $(TWO_AT_A_TIME) cuda-operators cuda-only cuda-shared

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

$(DEMO)/installed-$(SOURCES): EXTRAS :=
$(VENV)/installed-$(SOURCES): EXTRAS := [test,lint]
$(ORACLE)/installed-$(SOURCES) $(CUDA)/installed-$(SOURCES): EXTRAS := [test,oracle]

$(CUDA)/standin-built: $(STANDIN) | $(CUDA)/installed-$(SOURCES)
	tests/cuda_standin/build $(CUDA) $(CACHE)/cuda-standin
	touch $@

# pip makes bytecode for all but editable packages. Where Python may not write any, each process
# that a test or benchmark starts would compile the source again.
%/installed-$(SOURCES): pyproject.toml
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install $(EDITABLE) '.$(EXTRAS)'
	$*/bin/python -m compileall -q build/__editable__.*
	rm -f $*/installed-*
	touch $@

clean:
	rm -rf $(DEMO) $(VENV) $(ORACLE) $(CUDA) build dist *.egg-info
