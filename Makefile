PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-sweeps test-slow test-notebooks lint notebooks bench gpu docs

demo: $(VENV)/.run
	$(BIN)/python examples/train_lm.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-sweeps: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "sweep and not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(ARGS)

test-notebooks: $(VENV)/.dev
	$(BIN)/pytest -m slow tests/project/test_notebooks.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: $(VENV)/.dev
	$(BIN)/jupyter lab notebooks

bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps -r requirements/peers.txt
	set -e; for name in paths step small optimizers functional costs agreement simulated backward \
		storage losses race; do \
		$(BIN)/python -m benchmarks.$$name; done
	$(BIN)/python -m benchmarks.loop --rounds 9
	$(BIN)/python -m benchmarks.muon --rounds 41
	$(BIN)/python -m benchmarks.rules
	$(BIN)/python -m benchmarks.soap --rounds 9
	$(BIN)/python -m benchmarks.norm --rounds 51
	$(BIN)/python -m benchmarks.ranks --rounds 31
	$(BIN)/python -m benchmarks.overlap --rounds 41
	unshare -rn $(BIN)/python -m benchmarks.overlap --rate 2gbit --rounds 11
	$(BIN)/python -m benchmarks.tables

gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu

docs: $(VENV)/.dev
	$(BIN)/python -m mkdocs build --strict

$(VENV)/.run: requirements/run.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/run.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.run requirements/dev.txt
	$(BIN)/pip install --quiet -r requirements/dev.txt
	touch $@
