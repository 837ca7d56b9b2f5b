PYTHON ?= python3
BIN := .venv/bin
WORKERS := -n auto --maxprocesses 4 --dist worksteal
PYTEST := $(BIN)/pytest $(WORKERS)

# The tests and the demo start many processes, which would each compile Covey again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest arm home-assistant check references site

demo: .venv/demo.installed
	$(BIN)/covey demo $(ARGS)

# tests/slow.txt divides the tests between these two.
test: .venv/test.installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/test.installed
	$(PYTEST) -m slow $(ARGS)

# The quick tests, on the oldest version of each dependency that pyproject.toml allows.
# Four are left out: their model files have opsets that the oldest onnxruntime can't load.
NEWER_OPSETS := test_converters.py::test_operator[Attention] test_converters.py::test_operator[Gelu \
	test_files.py::test_a_newer_operator test_files.py::test_scikit_learn_regressor
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest $(WORKERS) -m 'not slow' \
		$(NEWER_OPSETS:%='--deselect=tests/covey/graph/importer/%') $(ARGS)

# An emulated Raspberry Pi for tests/arm. It needs Debian, with qemu-user-static.
arm: .arm/python

# A real Home Assistant for tests/fleet/test_home_assistant.py. Its pins clash with Covey's.
home-assistant: .venv-home-assistant/installed

check: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

references: .venv/test.installed
	$(BIN)/python -m docs.references

# The manual, with its search. `.venv/bin/mkdocs serve` shows it.
site: .venv/test.installed
	$(BIN)/mkdocs build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Covey needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-lowest/installed: pyproject.toml tests/lowest_versions.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest_versions.py > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/pins.txt --editable '.[test]'
	touch $@

.arm/python: pyproject.toml tests/arm/install.sh | $(BIN)/pip
	tests/arm/install.sh .arm $(BIN)/pip

# The last release for Python 3.11, with what its MQTT integration would install by itself.
.venv-home-assistant/installed:
	$(PYTHON) -m venv --clear .venv-home-assistant
	.venv-home-assistant/bin/pip install --quiet homeassistant==2024.3.3 paho-mqtt==1.6.1 janus==1.0.0 \
		aiohttp_cors==0.7.0 aiohttp-fast-url-dispatcher==0.3.0 aiohttp-zlib-ng==0.3.1
	touch $@
