PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-all test-gpu lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/facedex demo

test: install
	$(BIN)/pytest -m "not slow"

test-all: install
	$(BIN)/pytest

test-gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU.')"
	$(BIN)/pytest -m gpu

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

lint: install node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint
