PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?=
comma := ,

.PHONY: demo test test-unit notebook docs lint bench h100 resources

# If the parser cannot be downloaded, the demo skips the labels from descriptions.
demo: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable ".[questions]"
	-. $(BIN)/activate && bash scripts/get_parser.sh
	$(BIN)/vidsift demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

# Excludes the tests that train whole runs or drive a browser.
test-unit: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not integration and not browser"

# Executes the notebook without saving its outputs. An exception in a cell is an error.
notebook: $(VENV)/.dev
	$(BIN)/jupyter execute --timeout=300 notebooks/tour.ipynb

# Builds the manual in build/docs. A broken link or a malformed docstring is an error.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# For example: make h100 ARGS="span simbase --precision float32"
h100: $(VENV)/.runtime
	. $(BIN)/activate && bash scripts/h100.sh $(ARGS)

# Downloads what some tests need: spaCy's parser, WordNet and three pretrained models (1.4 GB).
resources: $(VENV)/.dev
	. $(BIN)/activate && bash scripts/get_parser.sh && bash scripts/get_wordnet.sh
	$(BIN)/python scripts/get_models.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.dev: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@ $(VENV)/.runtime
