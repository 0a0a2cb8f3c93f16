PYTHON ?= python3
BIN := .venv/bin
OLDEST_RAY := 2.44.0
BENCHMARKS ?= peers shares watching logger_cpu scaling memory learning examples sizing health

.PHONY: demo test test-fast test-all test-oldest lint format check-wheel benchmark

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not matrix"

test-fast: .venv/installed
	$(BIN)/pytest -n 2 -m "not (matrix or ray or slow)"

test-all: .venv/installed
	$(BIN)/pytest -n 2
	PYTHON=$(PYTHON) bash .ci/check-wheel clean

# Every test, on the oldest Ray that setup.cfg allows. Its RLlib pins a gymnasium too old for Atari.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

check-wheel: .venv/installed
	bash .ci/check-wheel

benchmark: .venv/installed .venv-sample-factory/installed
	$(BIN)/pip install --quiet -c constraints.txt -r benchmarks/requirements.txt
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# pip would compile bytecode on one core only, and also for the dependencies' own tests. Like
# pip, this ignores the few files that are written for a newer Python.
.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt \
		-e ".[rllib,tensorboard,atari,pettingzoo,dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

.venv-oldest/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -e ".[rllib,tensorboard,pettingzoo,dev]" \
		ray==$(OLDEST_RAY) $$(grep '^torch==' constraints.txt)
	touch $@

# Sample Factory needs an older NumPy and gymnasium than this package.
.venv-sample-factory/installed: constraints.txt
	$(PYTHON) -m venv .venv-sample-factory
	.venv-sample-factory/bin/pip install --quiet sample-factory==2.1.1 \
		$$(grep -E '^(torch|ale-py)==' constraints.txt)
	touch $@
