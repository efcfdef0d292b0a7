PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo test lint wheel-check

# Only what converting and serving need. Afterwards: . .venv/bin/activate
install: $(VENV)/.installed

# Where the simulator does not install, the demo replays a recording and says why.
demo: $(VENV)/.installed
	-$(MAKE) --no-print-directory $(VENV)/.installed-sim
	$(BIN)/taktd demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(VENV)/.installed-dev
	bash .ci/check-wheel $(abspath $(BIN)/python)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-sim: $(VENV)/.installed
	$(INSTALL) '.[sim]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) '.[dev,sim]'
	touch $@
