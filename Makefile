PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# The tests and the demo start many processes, which would each compile Covey again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow check references

demo: .venv/demo.installed
	$(BIN)/covey demo $(ARGS)

# tests/slow.txt divides the tests between these two.
test: .venv/test.installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/test.installed
	$(PYTEST) -m slow $(ARGS)

check: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

references: .venv/test.installed
	$(BIN)/python -m docs.references

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Covey needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
