PYTHON ?= python3
# The demo has an environment of its own, because it needs none of the extras.
DEMO := .venv-demo
DEV := .venv
# Ray and Flower contact outside addresses by default; CI sets this to cut them off.
ISOLATE ?=
# One thread in each of the parallel processes, which would otherwise compete for the cores.
PYTEST = OMP_NUM_THREADS=1 $(ISOLATE) $(DEV)/bin/python -m pytest --numprocesses auto --dist worksteal
SLOW_FOLDERS := engines experiments

.PHONY: demo test test-long quick docs lint setup windows r

demo: $(DEMO)/installed
	$(DEMO)/bin/fedspan demo --overwrite

test: setup
	$(PYTEST) -m "not long"

test-long: setup
	$(PYTEST) -m long

quick: setup
	$(PYTEST) -m "not slow" $(SLOW_FOLDERS:%=--ignore=tests/%)

docs: setup
	$(DEV)/bin/mkdocs build --strict

lint: setup
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

windows: setup
	PATH="$(CURDIR)/$(DEV)/bin:$$PATH" .ci/windows/check

r: setup
	.ci/check-r

setup: $(DEV)/installed

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python -m pip install --quiet --editable .
	touch $@

$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
