# `make demo` and `make test` do all their own set-up, in .venv.

PYTHON ?= python3
# A requirement for pip, such as torch==2.13.0.
TORCH ?= torch
# The releases that `make test-matrix` covers, and where their environments go.
MATRIX ?= 2.11 2.12 2.13 2.14 2.15 2.16
VENVS ?= .venvs
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

BIN := .venv/bin
READY := .venv/.ready

# The tests start many interpreters, and each would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-matrix

demo: $(READY)
	PYTHON=$(BIN)/python examples/demo.sh $(RUN)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-matrix: $(MATRIX:%=test-torch-%)

test-torch-%: $(VENVS)/torch-%/.ready
	OMP_NUM_THREADS=1 $(VENVS)/torch-$*/bin/pytest -n auto --maxprocesses 8 --dist worksteal \
		tests/library tests/trainer/test_integration.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" uv --editable ".[dflash,test,lint]"
	touch $@

# The oldest torch goes with the oldest transformers.
.PRECIOUS: $(VENVS)/torch-%/.ready
$(VENVS)/torch-%/.ready: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "torch==$*.*" $(if $(filter 2.11,$*),"transformers==5.17.*") \
		--editable ".[dflash,test]"
	touch $@
