# Each target but lower-bounds first creates .venv from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
READY := $(VENV)/.installed
NATIVE := $(wildcard fedpriv/nextword/native/*)
WEB := clients/web
PAGE := fedpriv/deploy/page/kernel.wasm

.PHONY: run page test quick lint lint-web lower-bounds flower benchmark install

run: $(READY)  ## Train the default federation; pass flags as ARGS="--epsilon 4"
	$(BIN)/fedpriv simulate $(ARGS)

page: $(PAGE)  ## Build the page for browsers, and the client for Node; needs npm and clang

test: $(READY)  ## Run every test
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

quick: $(READY)  ## Run the tests that start no Ray, Flower or compiler
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(READY)  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-web: $(WEB)/node_modules/.package-lock.json  ## The same for the TypeScript
	cd $(WEB) && npm run --silent lint

lower-bounds:  ## Run the quick tests with the oldest dependencies that pyproject.toml allows
	PYTHON=$(PYTHON) .ci/lower-bounds $(ARGS)

flower: $(READY)  ## Train through `flwr run .`
	$(BIN)/python server/run_local.py $(ARGS)

benchmark: $(READY)  ## Time fedpriv beside its peers
	$(BIN)/python -m experiments.benchmark $(ARGS)

install: $(READY)

$(PAGE): $(WEB)/node_modules/.package-lock.json $(WEB)/build.js $(wildcard $(WEB)/src/*.ts $(WEB)/src/*/*) $(NATIVE)
	@command -v $${WASI_CXX:-clang++} >/dev/null || { echo "The page needs clang for WebAssembly; see clients/README.md." >&2; exit 1; }
	cd $(WEB) && npm run --silent build

$(WEB)/node_modules/.package-lock.json: $(WEB)/package-lock.json
	cd $(WEB) && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error

$(READY): pyproject.toml constraints.txt $(NATIVE)
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "fedpriv needs Python 3.11 to 3.14; name one with make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV), which takes a few minutes the first time."
	$(PIP) install --quiet torch==2.13.0
	$(PIP) install --quiet --constraint constraints.txt --editable ".[dev,onnx,tensorboard,transformers]"
	touch $@
