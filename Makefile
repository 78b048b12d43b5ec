# Each target does its own set-up: `demo`, `test` and `lint` in .venv, the others under .venvs.

PYTHON ?= python3
# A requirement for pip, such as torch==2.13.0.
TORCH ?= torch
# What `make test-matrix` covers, each as PYTHON-TORCH. A torch alone, such as 2.13, runs on Python 3.11.
MATRIX ?= 3.11-2.11 3.12-2.12 3.11-2.13 3.13-2.14 3.11-2.15 3.11-2.16 3.14-2.16 3.14t-2.16
VENVS ?= .venvs
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

BIN := .venv/bin
READY := .venv/.ready
PYTEST := pytest -n auto --maxprocesses 8 --dist worksteal

# The tests start many interpreters, and each would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-matrix canary

demo: $(READY)
	PYTHON=$(BIN)/python examples/demo.sh $(RUN)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" "transformers[serving]" --editable ".[dflash,hub,test,test-libraries,lint]"
	$(BIN)/pip install --quiet --no-compile --no-deps dflash==0.1.0  # the authors' model, to test ours against
	touch $@

UV := $(VENVS)/uv/bin/uv
$(UV):
	$(PYTHON) -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/pip install --quiet uv

# What has this torch moved? Fails, and names each step that is lost, if there is anything.
canary: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(VENVS)/canary
	$(UV) pip install --quiet --python $(VENVS)/canary "$(TORCH)" transformers --editable .
	$(VENVS)/canary/bin/python -m torch_threadsafe status --strict

test-matrix: $(foreach pair,$(MATRIX),test-on-$(if $(findstring -,$(pair)),,3.11-)$(pair))

python_of = $(word 1,$(subst -, ,$1))
torch_of = $(word 2,$(subst -, ,$1))
free_threaded = $(filter %t,$(call python_of,$1))

# Free-threaded Python goes without transformers, whose dependencies have no wheels for it.
test-on-%: $(VENVS)/on-%/.ready $(VENVS)/pad.so
	$(if $(call free_threaded,$*),LD_PRELOAD=$(abspath $(VENVS)/pad.so)) OMP_NUM_THREADS=1 $(VENVS)/on-$*/bin/$(PYTEST) tests/library \
		$(if $(call free_threaded,$*),,tests/trainer/test_integration.py)

# The oldest torch goes with the oldest transformers.
.PRECIOUS: $(VENVS)/on-%/.ready
$(VENVS)/on-%/.ready: pyproject.toml | $(UV)
	$(MAKE) --no-print-directory $(VENVS)/python-$(call python_of,$*)
	$(UV) venv --quiet --allow-existing --python $(VENVS)/python-$(call python_of,$*)/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) "torch==$(call torch_of,$*).*" \
		$(if $(filter 2.11,$(call torch_of,$*)),"transformers==5.17.*") \
		--editable ".[test$(if $(call free_threaded,$*),,$(comma)dflash)]"
	touch $@

comma := ,

# Without this, torch crashes on free-threaded Python whatever the library does.
$(VENVS)/pad.so: scripts/pad_thread_states.c | $(UV)
	$(CC) -shared -fPIC -o $@ $<

$(VENVS)/python-%:
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $@) \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)
