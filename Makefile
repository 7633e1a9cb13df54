PYTHON ?= python3
BIN := .venv/bin

# Without a GPU, torch is the release that CI tests. Beside one, it is the release that has run on a GPU.
ifeq ($(shell nvidia-smi -L 2>/dev/null),)
TORCH ?= torch==2.13.0
else
TORCH ?= torch==2.11.0
endif

.PHONY: sweep b200 test lint docs

sweep: .venv/installed
	$(BIN)/pytest -n auto -q --tb=no cases/pr.toml $(ARGS)

# Each implementation is named, so the run fails if one checks nothing. Those that are yours to supply may be absent.
# The timings come after the checks, on an idle GPU.
b200: .venv/installed
	@$(BIN)/python -c 'import sys, torch; blackwell = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10; \
	sys.exit(0 if blackwell else "make b200 needs a GPU of compute capability 10. To emulate one on Hopper: difftest run pr --impl fmha")'
	@impls='--impl fmha --impl fa4'; absent=; \
	if [ -n "$$CUTLASS_PATH" ]; then impls="$$impls --impl cutlass"; \
	else absent='Left out cutlass: set CUTLASS_PATH to a checkout of github.com/NVIDIA/cutlass.\n'; fi; \
	if $(BIN)/python -c 'import sys, importlib.util; sys.exit(not importlib.util.find_spec("dsv4"))'; then impls="$$impls --impl dsv4"; \
	else absent="$${absent}Left out dsv4: put the folder that holds your dsv4 package on PYTHONPATH.\n"; fi; \
	$(BIN)/pytest -n auto -q --tb=no cases/regression.toml cases/pr.toml cases/dsv4.toml $$impls $(ARGS); \
	code=$$?; peers='--impl fmha+split --impl fa4'; \
	if $(BIN)/python -c 'import sys, importlib.util; sys.exit(not importlib.util.find_spec("flash_mla"))'; then peers="$$peers --impl flashmla"; \
	else absent="$${absent}Left out flashmla from the timings: install github.com/deepseek-ai/FlashMLA.\n"; fi; \
	$(BIN)/python -m difftest bench perf benchmarks/fmha_v4.toml $$peers; timed=$$?; \
	printf '%b' "$$absent"; exit $$(( code ? code : timed ))

# Tests start hundreds of processes, which would each compile the sources where PYTHONDONTWRITEBYTECODE is set.
test: .venv/installed
	$(BIN)/python -m compileall -q difftest impls tests/kernels tests/forked.py
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds build/site, and fails on a broken link or anchor. To read it with search: .venv/bin/mkdocs serve
docs: .venv/installed
	PATH="$(BIN):$$PATH" mkdocs build

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt '$(TORCH)' --editable '.[dev,fa4]'
	touch $@
