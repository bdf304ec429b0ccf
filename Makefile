PYTHON ?= python3
BIN := .venv/bin
REHEARSAL ?= .venv-rehearsal
WHEELS ?= wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_NEEDS := 'hydra-core>=1.3.2,<1.4' pydantic pytest pytest-xdist 'backports.zstd; python_version < "3.14"'
# The tests hold torch to one release. A machine with a GPU gets the newest, which is the one that the rehearsal runs.
PINS := $(if $(shell command -v nvidia-smi),,-c constraints.txt)
CLUSTER := $(patsubst %,tests/end_to_end/test_%.py,slurm containers ssh nodes any_scheduler)

.PHONY: train quick test cluster rehearse lowest lint wheels gpu

train: .venv/.train
	$(BIN)/widthwise train $(ARGS)

quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not (process or browser or hub or compile or long)' $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,$(CLUSTER)) $(ARGS)

# These need root, and spend much of their time waiting for Slurm.
cluster: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(CLUSTER) $(ARGS)

rehearse: $(REHEARSAL)/.installed
	$(REHEARSAL)/bin/pytest -n 2 tests/rehearsal $(ARGS)
	$(REHEARSAL)/bin/python tests/rehearsal/stand_in.py host_time.py

lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest tests/lowest $(ARGS)

# What `make gpu` needs besides torch, accelerate and transformers. Hydra's parser has no wheel, so pip builds one.
wheels:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir $(WHEELS) 'antlr4-python3-runtime==4.9.*'
	$(PYTHON) -m pip download --dest $(WHEELS) --find-links $(WHEELS) --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) $(GPU_NEEDS) setuptools

# It leaves the machine's Python as it is, and uses no network.
gpu:
	rm -rf build/gpu build/lib
	$(PYTHON) -m pip install --quiet --no-index --find-links $(WHEELS) --target build/gpu $(GPU_NEEDS)
	$(PYTHON) -m pip install --quiet --no-index --find-links $(WHEELS) --target build/gpu --no-deps --upgrade .
	PYTHONPATH="$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(ARGS)

# mypy and import-linter need the five folders under one package, as they are once installed.
lint: .venv/.dev
	rm -rf build/links && mkdir -p build/links
	cp -rs "$(CURDIR)/api" build/links/widthwise
	ln -s "$(CURDIR)/conf" build/links/widthwise/
	for part in model trainer launch; do ln -s "$(CURDIR)/$$part" build/links/widthwise/_src/; done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINS) -e .
	touch $@

# s3fs pins botocore. Unless it is told, pip tries boto3's releases one by one for the matching version.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(PINS) -e '.[s3]'
	$(BIN)/python -m pip install $(PINS) -e '.[dev]' \
		boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')
	touch $@ .venv/.train

# With no constraints, so that it has the CUDA build of torch that a plain `pip install` gives to users.
$(REHEARSAL)/.installed: pyproject.toml
	$(PYTHON) -m venv $(REHEARSAL)
	$(REHEARSAL)/bin/python -m pip install --upgrade torch -e ".[transformers]" pytest pytest-xdist
	touch $@

# uv can install the lowest version that pyproject.toml allows of each dependency.
.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install uv pytest
	.venv-lowest/bin/uv pip install --python .venv-lowest --upgrade --resolution lowest-direct -e '.[bench,eval,s3,gs]'
	touch $@
