# Every target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPORT_VENV ?= .venv-export
MODELS ?= models
WEED ?= $(or $(shell command -v weed),build/seaweedfs/bin/weed)

SEED ?= 0
GRAPHS ?= 2000

.PHONY: demo test lint test-operators test-sweep test-differential test-kernels test-models test-faults
.PHONY: test-cluster test-install fuzz-readers bench models clean

demo: $(VENV)/.installed
	$(BIN)/farm build jobs/minilm.yaml -o build
	$(BIN)/farm verify build/minilm

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-operators: $(VENV)/.installed
	$(BIN)/python -m benchmarks.operators

test-sweep: $(VENV)/.installed
	$(BIN)/python -m tests.sweep

test-differential: $(VENV)/.installed
	$(BIN)/python -m tests.differential --graphs $(GRAPHS) --seed $(SEED)

fuzz-readers: $(VENV)/.installed
	$(BIN)/python -m tests.readers model manifest bundle entry --seconds 600

test-kernels: $(VENV)/.installed
	$(BIN)/pytest -m slow tests/workers/iree_backend/kernels

test-models: $(VENV)/.installed models
	FARM_TEST_MODELS=$(MODELS) $(BIN)/pytest -m slow tests/passes tests/farm/bundle tests/farm/targets \
		tests/farm/test_exported_models.py tests/farm/test_unbound_models.py tests/farm/test_quantised_models.py

test-faults: $(VENV)/.installed $(WEED)
	WEED=$(abspath $(WEED)) $(BIN)/pytest -m slow tests/farm/cache tests/farm/dispatch tests/farm/test_faults_*.py

test-cluster: $(VENV)/.installed
	$(BIN)/python -m tests.cluster

test-install: $(VENV)/.installed
	$(BIN)/pytest -m slow tests/test_install.py

bench: $(VENV)/.installed models
	$(BIN)/pip install --quiet --no-deps openvino  # Without its telemetry package.
	$(BIN)/python -m benchmarks --models $(MODELS) --chart docs/depth.svg
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.serving

models: $(MODELS)/.exported

$(MODELS)/.exported: | $(EXPORT_VENV)/.installed
	for exporter in torchscript dynamo; do \
		export="$(EXPORT_VENV)/bin/python -m benchmarks.export_models --exporter $$exporter -o $(MODELS)"; \
		$$export bert gpt2 smollm2 smollm2-kv resnet50 && $$export bert gpt2 smollm2 --layers 2 || exit; \
	done
	$(EXPORT_VENV)/bin/python -m benchmarks.export_models -o $(MODELS) vit wav2vec2 efficientnet
	touch $@

build/seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath build/seaweedfs) --channel conda-forge seaweedfs

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev,s3]'
	touch $@

$(EXPORT_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet --editable '.[export]'
	touch $@

clean:
	rm -rf build dist $(VENV) $(EXPORT_VENV)
