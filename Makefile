PYTHON ?= python3
BIN := .venv/bin
# The tests start dozens of processes, and each would compile the checkout again without bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --no-loadscope-reorder

.PHONY: setup test test-slow test-floors test-gpu lint demo

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Three workers keep two cores busy, since many tests wait for a timeout or for a paced replica.
test: setup
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not gpu" -n 3 --dist loadfile

# The gateway's tests run verifiers' client, which needs an older openai than they do.
VERIFIERS := build/verifiers
$(VERIFIERS)/.installed:
	$(PYTHON) -m venv $(VERIFIERS)
	$(VERIFIERS)/bin/pip install --quiet --no-compile verifiers==0.4.0 renderers==0.1.12
	touch $@

# Downloads a 2.6 GB checkpoint once.
test-slow: setup $(VERIFIERS)/.installed
	$(PYTEST) -m slow -n 2 --dist loadfile

# Installs the oldest versions that pyproject.toml allows, and runs rollouts, syncs and TRL steps.
# torch and Triton are linked from .venv instead, since their floors take gigabytes to download.
# The GPU tests run on those floors.
FLOORS := build/floors
test-floors: setup
	rm -rf $(FLOORS)
	$(PYTHON) -m venv $(FLOORS)/venv
	$(BIN)/python .ci/floors.py $(FLOORS)
	$(FLOORS)/venv/bin/pip install --quiet --no-compile --requirement $(FLOORS)/requirements.txt \
		pytest pytest-timeout pytest-xdist
	HF_HUB_OFFLINE=1 PYTHONDONTWRITEBYTECODE= $(FLOORS)/venv/bin/pytest -m "not slow and not gpu" \
		tests/trainer_bridge/trl tests/trainer_bridge/sync/test_adapters.py \
		tests/trainer_bridge/test_records.py tests/examples/test_grpo.py \
		tests/examples/test_problems.py tests/examples/test_grading.py
	rm -rf $(FLOORS)

# Sized for one 80 GB card and 16 cores. Tests that share a server or an engine share an xdist group.
test-gpu: setup
	HF_HUB_OFFLINE=1 $(PYTEST) -m gpu -n 16 --dist loadgroup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/python -m examples.demo
