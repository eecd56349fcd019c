# Each target does its own set-up, given Rust, C and C++ compilers and Python 3.10 or later. See docs/testing.md.

PYTHON ?= python3
VENV ?= .venv
# The demo takes two devices, unless this machine has exactly one GPU.
GPUS = $(if $(filter 1,$(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')),1,2)
FLAGS =
BIN := $(VENV)/bin
NVIDIA_VENV ?= $(VENV)-nvidia
COMPAT_VENV ?= $(VENV)-compat
PYTORCH_ENV ?= $(VENV)-pytorch
STAGE := $(or $(CARGO_TARGET_DIR),target)/stage
PIP := $(BIN)/python -m pip --disable-pip-version-check
CONDA := $(shell command -v micromamba || command -v conda)
POCL = $(abspath $(VENV))/pocl
KUBERNETES ?= $(abspath $(VENV))/kubernetes
CUDA_INCLUDE = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13/include

.PHONY: demo test lint build test-rust test-python test-collectives test-package test-cluster test-compat test-nvidia test-packaging wheel bundle bench-replay bench-advise bench-kernels bench-python test-examples bench-examples
.PHONY: test-pytorch bench-pytorch
.NOTPARALLEL:

# Staging completes the package in place.
demo bench-python bench-examples: export PYTHONPATH := $(CURDIR)/python

demo: $(VENV)/examples.installed
	$(PYTHON) scripts/stage.py --release
	$(STAGE)/bin/gpupool run --local --gpus $(GPUS) $(FLAGS) -- $(BIN)/python examples/jacobi.py

test: lint test-rust test-python

lint: $(VENV)/tests.installed
	cargo fmt --all --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cargo clippy --locked --workspace --all-targets -- -D warnings

# Tests and programs in one build, so that cargo picks one set of features and compiles each crate once.
build:
	cargo build --locked --workspace --lib --bins --tests
	$(PYTHON) scripts/stage.py --no-build

test-rust: build $(VENV)/tests.installed
	cargo test --locked --workspace
	GPUPOOL_TEST_CUDA_INCLUDE="$(CUDA_INCLUDE)" cargo test --locked --workspace --test headers -- --ignored

test-python: build $(VENV)/tests.installed $(VENV)/toolkits/installed
	$(BIN)/python -m pytest -n 2 -m 'not release and not exhaustive and not compat and not cluster' $(PYTEST_FLAGS)

test-collectives: build $(VENV)/tests.installed
	$(BIN)/python -m pytest tests/test_collectives.py tests/test_collective_faults.py $(PYTEST_FLAGS)

test-package: build $(VENV)/tests.installed
	$(BIN)/python -m pytest tests/test_package.py $(PYTEST_FLAGS)

test-examples: build $(VENV)/tests.installed
	$(BIN)/python -m pytest tests/test_halos.py tests/test_ladder.py $(PYTEST_FLAGS)

test-compat: $(COMPAT_VENV)/installed $(COMPAT_VENV)/toolkits/installed
	$(PYTHON) scripts/stage.py --release
	$(COMPAT_VENV)/bin/python -m pytest tests/compat $(PYTEST_FLAGS)

test-cluster: build $(VENV)/tests.installed $(VENV)/cluster.installed $(KUBERNETES)/bin/kube-apiserver
	scripts/debian_packages.sh munge slurm-client slurmctld slurmd
	GPUPOOL_TEST_KUBERNETES="$(abspath $(KUBERNETES))/bin" $(BIN)/python -m pytest -m cluster $(PYTEST_FLAGS)

test-nvidia: $(NVIDIA_VENV)/installed
	$(PYTHON) scripts/stage.py
	$(NVIDIA_VENV)/bin/python -m pytest tests/nvidia $(PYTEST_FLAGS)

test-pytorch: $(PYTORCH_ENV)/installed
	$(PYTHON) scripts/stage.py --release
	$(PYTORCH_ENV)/bin/python -m pytest tests/pytorch $(PYTEST_FLAGS)

test-packaging: $(VENV)/tests.installed
	$(BIN)/python -m pytest -m release $(PYTEST_FLAGS)

bench-examples: $(VENV)/tests.installed
	$(PYTHON) scripts/stage.py --release
	$(STAGE)/bin/gpupool run --local --gpus $(GPUS) $(FLAGS) -- $(BIN)/python examples/race_twins.py

bench-replay:
	$(PYTHON) scripts/stage.py --release
	$(PYTHON) scripts/bench_replay.py $(FLAGS)

bench-advise:
	$(PYTHON) scripts/stage.py --release
	$(PYTHON) scripts/bench_advise.py $(FLAGS)

# Debian 12's PoCL is much slower than conda-forge's, so it is the second choice.
bench-kernels: $(VENV)/scripts.installed
ifdef CONDA
	test -d $(POCL) || $(CONDA) create --quiet --yes --prefix $(POCL) --channel conda-forge pocl-cpu=7.1
else
	scripts/debian_packages.sh pocl-opencl-icd
endif
	$(PYTHON) scripts/stage.py --release
	$(if $(CONDA),OCL_ICD_VENDORS=$(POCL)/etc/OpenCL/vendors) $(BIN)/python scripts/bench_kernels.py $(FLAGS)

bench-python: $(VENV)/examples.installed
	$(PYTHON) scripts/stage.py --release
	$(STAGE)/bin/gpupool run --local $(FLAGS) -- $(BIN)/python scripts/bench_python.py

bench-pytorch: $(PYTORCH_ENV)/installed
	$(PYTHON) scripts/stage.py --release
	$(PYTORCH_ENV)/bin/python scripts/bench_pytorch.py $(FLAGS)

wheel: $(BIN)/pip
	$(PIP) wheel --no-deps --wheel-dir dist .

bundle: $(BIN)/pip
	$(BIN)/python scripts/bundle.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Each major version of NVIDIA's toolkit, in a folder of its own inside an environment.
%/toolkits/installed: tests/runtime/toolkit12.txt tests/runtime/toolkit13.txt
	rm -rf $(@D)
	for major in 12 13; do $*/bin/python -m pip --disable-pip-version-check install --quiet \
	    --target $(@D)/$$major --requirement tests/runtime/toolkit$$major.txt || exit; done
	touch $@

$(COMPAT_VENV)/installed: tests/compat/requirements.txt examples/requirements.txt
	$(PYTHON) -m venv $(COMPAT_VENV)
	$(COMPAT_VENV)/bin/python -m pip --disable-pip-version-check install --quiet --requirement $<
	touch $@

$(KUBERNETES)/bin/kube-apiserver:
	$(or $(CONDA),$(error installing Kubernetes takes micromamba or conda)) create --quiet --yes --prefix $(KUBERNETES) \
	    --override-channels --channel conda-forge etcd kubernetes-server=1.34 kubernetes-client=1.34

$(VENV)/cluster.installed: tests/cluster/requirements.txt | $(BIN)/pip
	$(PIP) install --quiet --requirement $<
	touch $@

$(NVIDIA_VENV)/installed: tests/nvidia/requirements.txt
	$(PYTHON) -m venv $(NVIDIA_VENV)
	$(NVIDIA_VENV)/bin/python -m pip --disable-pip-version-check install --quiet --requirement $<
	touch $@

# PyPI's builds hold no PTX. The variable lets conda choose a CUDA build on a machine with no driver.
$(PYTORCH_ENV)/bin/torchrun:
	$(if $(CONDA),,$(error PyTorch with PTX comes from conda-forge: put micromamba or conda on PATH))
	CONDA_OVERRIDE_CUDA=12.9 $(CONDA) create --quiet --yes --prefix $(abspath $(PYTORCH_ENV)) \
	    --override-channels --channel conda-forge 'pytorch=2.10.0=cuda129*' numpy pip

$(PYTORCH_ENV)/installed: tests/pytorch/requirements.txt | $(PYTORCH_ENV)/bin/torchrun
	$(PYTORCH_ENV)/bin/python -m pip --disable-pip-version-check install --quiet --requirement $<
	touch $@

$(VENV)/%.installed: %/requirements.txt examples/requirements.txt | $(BIN)/pip
	$(PIP) install --quiet --requirement $<
	touch $@
