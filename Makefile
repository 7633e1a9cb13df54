PYTHON ?= python3
BIN := .venv/bin

# Without a GPU, torch is pinned to the release that CI tests, and no kernel library is needed.
ifeq ($(shell nvidia-smi -L 2>/dev/null),)
TORCH ?= torch==2.13.0
EXTRAS ?= dev
else
TORCH ?= torch
EXTRAS ?= dev,fa4
endif

.PHONY: sweep test lint

sweep: .venv/installed
	$(BIN)/pytest -n auto -q --tb=no cases/pr.toml $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
