PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= learning speed time_to_score examples peers shares patches watching logger_cpu scaling \
	memory sizing health rollback precision page reading verdicts silent_bugs pong self_play

.PHONY: docs demo test test-fast test-all test-oldest lint format check-wheel benchmark test-gpu \
	benchmark-gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not matrix"

test-fast: .venv/installed
	$(BIN)/pytest -n 2 -m "not (matrix or ray or slow)"

test-all: .venv/installed
	$(BIN)/pytest -n 2
	PYTHON=$(PYTHON) bash .ci/check-wheel clean

# Every test, on the oldest release of each dependency that setup.cfg allows. The oldest RLlib pins a
# gymnasium too old for Atari, and the oldest PyTorch cannot export, so those two extras are left out.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2

# These two take the Python on PATH, since .venv may hold a build of PyTorch without CUDA.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU is found.')"
	$(PYTHON) -m pytest -o addopts= tests/gpu

benchmark-gpu:
	$(PYTHON) -m benchmarks.gpu cuda

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.tables

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

check-wheel: .venv/installed
	bash .ci/check-wheel

benchmark: .venv/installed .venv-sample-factory/installed .venv-sbx/installed
	$(BIN)/pip install --quiet -c constraints.txt -r benchmarks/requirements.txt
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# pip would compile bytecode on one core only, and also for the dependencies' own tests. Like
# pip, this ignores the few files that are written for a newer Python.
.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt \
		-e ".[alerts,rllib,tensorboard,atari,envpool,onnx,optuna,pettingzoo,report,sb3,video,dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

# pip backtracks without end under these pins, and uv does not.
.venv-oldest/installed: setup.cfg
	$(PYTHON) -m venv .venv-oldest
	sed -nE '/^atari =/,/^pettingzoo =/d; s/^ +([[:alnum:]-]+)(\[.*\])?>=/\1==/p' setup.cfg > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --compile-bytecode --python .venv-oldest -c .venv-oldest/floors.txt \
		-e ".[alerts,rllib,tensorboard,optuna,pettingzoo,report,sb3,video,dev]"
	touch $@

# Sample Factory needs an older NumPy and gymnasium than this package.
.venv-sample-factory/installed: constraints.txt
	$(PYTHON) -m venv .venv-sample-factory
	.venv-sample-factory/bin/pip install --quiet sample-factory==2.1.1 \
		"numpy<2" box2d mujoco imageio pygame \
		$$(grep -E '^(torch|ale-py)==' constraints.txt)
	touch $@

.venv-sbx/installed: constraints.txt
	$(PYTHON) -m venv .venv-sbx
	.venv-sbx/bin/pip install --quiet sbx-rl==0.28.0 box2d "gymnasium[mujoco]" pygame \
		$$(grep -E '^(torch|gymnasium)==' constraints.txt)
	touch $@
