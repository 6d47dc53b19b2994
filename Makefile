PYTHON ?= python3
VENV ?= .venv
PORT ?= 5555
BIN := $(VENV)/bin

.PHONY: demo demo-page test test-fast test-spawn kill-test lint docs bench

demo: $(VENV)/.has-sql
	$(BIN)/python example_project/demo.py

demo-page: $(VENV)/.has-sql $(VENV)/.has-flower
	$(BIN)/python example_project/demo.py --flower $(PORT)

# Tests with real processes mostly wait, so even two cores keep six of them going.
test: $(VENV)/.has-test
	$(BIN)/pytest -n 6 --dist loadgroup $(TESTS)

test-fast: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist worksteal --fast -rfE $(TESTS)

# The worker's tests again, with pool processes spawned as they are on macOS.
test-spawn: $(VENV)/.has-test
	ANCHORBEAT_TEST_START_METHOD=spawn $(BIN)/pytest -n 4 --dist loadgroup tests/worker tests/end_to_end/test_exactly_once.py

kill-test: $(VENV)/.has-test
	ANCHORBEAT_FULL_KILL_TEST=1 $(BIN)/pytest -n 2 tests/end_to_end/test_exactly_once.py tests/sqs/test_faults.py
	ANCHORBEAT_FULL_KILL_TEST=1 ANCHORBEAT_TEST_START_METHOD=spawn $(BIN)/pytest -n 2 tests/end_to_end/test_exactly_once.py

# The variable keeps pyright from looking for a newer version of itself.
lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports --no-cache

# A broken link is a warning to Sphinx, and -W makes it a failure.
docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -q -E -W -c docs/site . build/site
	cp build/site/README.html build/site/index.html
	@echo "Open build/site/index.html"

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH)

# Installs the project with one of its extras. PINS may hold further requirements.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
