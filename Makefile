PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/anabranch

# Two environments: `make test` and `make demo` must work where PyTorch is absent.
VENV := .venv
ORACLE := .venv-oracle
export ANABRANCH_MODELS ?= $(CACHE)/models

# A strict editable install links each source file, so it is redone when the list changes.
SOURCES := $(shell find api devices futures engine -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
EDITABLE := --quiet --config-settings editable_mode=strict --editable

.PHONY: demo test stress lint examples wheel-check oracle models bench gpu setup setup-oracle clean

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

bench: MODELS := minilm vit whisper distilgpt2 resnet50
bench: models
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(ORACLE)/bin/python -m benchmarks $(ONLY)

gpu:
	PYTHON=$(PYTHON) tools/gpu_check.sh

setup: $(VENV)/installed-$(SOURCES)
setup-oracle: $(ORACLE)/installed-$(SOURCES)

$(VENV)/installed-$(SOURCES): EXTRAS := test,lint
$(ORACLE)/installed-$(SOURCES): EXTRAS := test,oracle

# pip makes bytecode for all but editable packages. Where Python may not write any, each process
# that a test or benchmark starts would compile the source again.
%/installed-$(SOURCES): pyproject.toml
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install $(EDITABLE) '.[$(EXTRAS)]'
	$*/bin/python -m compileall -q build/__editable__.*
	rm -f $*/installed-*
	touch $@

clean:
	rm -rf $(VENV) $(ORACLE) build dist *.egg-info
