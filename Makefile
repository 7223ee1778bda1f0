# PYTHON only installs uv, which provides the version in .python-version. It needs the venv module
# (python3-venv on Debian and Ubuntu). To use an existing uv instead, set UV to its path.
PYTHON ?= python3
UV ?= .uv/bin/uv
VENV ?= .venv
# TORCH=cpu installs PyTorch's CPU wheels, from PyTorch's index, instead of PyPI's CUDA build.
TORCH ?=

BIN := $(VENV)/bin
# GPU hosts run Python 3.12, and spconv has no build for Python 3.14.
VENV_312 := $(VENV)-3.12
UV_INSTALL := $(UV) pip install --compile-bytecode $(if $(TORCH),--torch-backend $(TORCH))
INSTALL := $(UV_INSTALL) --python $(BIN)/python --constraints constraints.txt
INSTALL_312 := $(UV_INSTALL) --python $(VENV_312)/bin/python \
	--constraints $(VENV_312)/constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-gpu-host lint docs soak bench
.DELETE_ON_ERROR:

run: $(VENV)/has-server
	$(BIN)/echosweep serve $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST) $(ARGS)

# Runs the GPU tests and the server from the checkout, with the library versions of a GPU host.
test-gpu-host: $(VENV_312)/has-gpu-host
	$(VENV_312)/bin/python $(PYTEST) tests/gpu tests/test_checkout.py \
		-W 'ignore:Conversion of an array with ndim > 0:DeprecationWarning' $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/zensical build --clean --strict

# Regenerates the reference pages, and builds the manual in site/.
docs: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/python -m scripts.generate_references
	$(BIN)/zensical build --clean --strict

soak: $(VENV)/has-test
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: $(VENV)/has-server $(VENV_312)/has-spconv
	$(BIN)/python -m benchmarks.segment --spconv-python $(VENV_312)/bin/python $(ARGS)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --no-project $(VENV)
	touch $@

$(VENV)/has-server: pyproject.toml constraints.txt $(VENV)/created
	$(INSTALL) --editable .
	touch $@

# One stamp file for each of pyproject.toml's extras.
$(VENV)/has-%: pyproject.toml client/pyproject.toml constraints.txt $(VENV)/created
	$(INSTALL) --editable '.[$*]' --editable client
	touch $@

# The dependency groups and their torch determine the versions that are filtered out here.
$(VENV_312)/constraints.txt: constraints.txt | $(UV)
	$(UV) venv --quiet --clear --no-project --python 3.12 $(VENV_312)
	grep -Ev '^(numpy=|torch=|triton=|setuptools=|nvidia-|cuda-)' $< > $@

$(VENV_312)/has-gpu-host: pyproject.toml $(VENV_312)/constraints.txt
	$(INSTALL_312) --group gpu-host --requirements pyproject.toml
	touch $@

$(VENV_312)/has-spconv: pyproject.toml $(VENV_312)/constraints.txt
	$(INSTALL_312) --group spconv
	touch $@
