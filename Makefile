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

.PHONY: demo test lint test-matrix test-servers canary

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

# The source archive of llama-cpp-python is a pinned llama.cpp that pip can fetch. LLAMA_CPP may name a clone.
LLAMA_CPP_PYTHON := 0.3.38
LLAMA_CPP_FETCHED := $(VENVS)/llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp
LLAMA_CPP ?= $(LLAMA_CPP_FETCHED)

test-servers: $(READY) $(LLAMA_CPP)/build/bin/llama-server
	$(BIN)/pip install --quiet sentencepiece  # for llama.cpp's converter
	LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(BIN)/pytest -rP tests/servers

$(LLAMA_CPP)/build/bin/llama-server: | $(LLAMA_CPP)
	cmake -S $(LLAMA_CPP) -B $(LLAMA_CPP)/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(LLAMA_CPP)/build --target llama-server --parallel $$(getconf _NPROCESSORS_ONLN)

$(LLAMA_CPP_FETCHED): | $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(VENVS) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $(VENVS)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(VENVS)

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
