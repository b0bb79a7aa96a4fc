PYTHON ?= python3
# The demo has an environment of its own, because it needs none of the extras.
DEMO := .venv-demo
DEV := .venv
# Ray and Flower contact outside addresses by default; CI sets this to cut them off.
ISOLATE ?=

.PHONY: demo test lint setup

demo: $(DEMO)/installed
	$(DEMO)/bin/fedspan demo --overwrite

test: setup
	$(ISOLATE) $(DEV)/bin/python -m pytest

lint: setup
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

setup: $(DEV)/installed

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --editable .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
