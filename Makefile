PYTHON ?= python3
BIN := .venv/bin

# Without a GPU, torch is pinned to the release that CI tests.
ifeq ($(shell nvidia-smi -L 2>/dev/null),)
TORCH ?= torch==2.13.0
else
TORCH ?= torch
endif

.PHONY: sweep b200 test lint

sweep: .venv/installed
	$(BIN)/pytest -n auto -q --tb=no cases/pr.toml $(ARGS)

# A named implementation that checks nothing fails the run.
b200: .venv/installed
	@$(BIN)/python -c 'import sys, torch; blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10; \
	sys.exit(0 if blackwell else "make b200 needs a GPU of compute capability 10. To emulate one on Hopper: difftest run pr --impl fmha")'
	$(BIN)/pytest -n auto -q --tb=no cases/regression.toml cases/pr.toml --impl fmha --impl cutlass --impl fa4 $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev,fa4]'
	touch $@
