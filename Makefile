# Every target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXPORT_VENV ?= .venv-export
MODELS ?= models

.PHONY: demo test lint bench models clean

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

bench: $(VENV)/.installed models
	$(BIN)/python -m benchmarks --models $(MODELS) --chart docs/depth.svg

models: $(MODELS)/.exported

$(MODELS)/.exported: | $(EXPORT_VENV)/.installed
	for exporter in torchscript dynamo; do \
		$(EXPORT_VENV)/bin/python -m benchmarks.export_models bert gpt2 smollm2 smollm2-kv resnet50 \
			--exporter $$exporter -o $(MODELS) || exit; \
	done
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(EXPORT_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet --editable '.[export]'
	touch $@

clean:
	rm -rf build dist $(VENV) $(EXPORT_VENV)
