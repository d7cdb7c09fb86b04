# Every target sets up what it needs. `make test PYTEST_ARGS="-k resume"` passes arguments on.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := $(BIN)/python -m examples.gpt
DEMO_ARGS := --config configs/laptop.yaml --trainer.enable_progress_bar=false $(if $(TEXT),--data.file="$(TEXT)")

# Each of the tests' interpreters would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-simulator setup-oldest setup-newest setup-floors api demo lint bench bench-libraries
.PHONY: test test-all test-slow test-simulated test-cuda test-versions test-newest test-newest-all test-floors test-package

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
	touch $@

# TEXT=path trains on your own file.
demo: setup
	rm -rf runs/laptop
	$(DEMO) fit $(DEMO_ARGS) --trainer.max_epochs=1
	$(DEMO) fit $(DEMO_ARGS) --ckpt_path=last --trainer.devices=2 --data.batch_size=16
	$(DEMO) predict $(DEMO_ARGS) --ckpt_path=last --trainer.devices=1 --trainer.strategy.shard_size=1

# Writes docs/api.md from the docstrings.
api: setup
	$(BIN)/python -m docs.generate_api

# actionlint is a Go program. Without one on the PATH, conda-forge's build is installed.
ACTIONLINT := $(or $(shell command -v actionlint),.venv-actionlint/bin/actionlint)
CONDA_CLIENT = $(shell command -v micromamba || command -v mamba || command -v conda)

.venv-actionlint/bin/actionlint:
	$(if $(CONDA_CLIENT),,$(error `make lint` needs actionlint. Put it on the PATH, or else micromamba, mamba or conda))
	$(CONDA_CLIENT) create --quiet --yes --prefix "$(CURDIR)/.venv-actionlint" --override-channels --channel conda-forge actionlint

lint: setup $(ACTIONLINT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(ACTIONLINT) .github/workflows/*.yml

PYTEST := $(BIN)/python -m pytest -n 3 --dist worksteal

test: setup
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

# All that `make test` leaves out.
test-all: test-slow test-simulated test-newest

test-slow: setup
	$(PYTEST) -m slow $(PYTEST_ARGS)

# Needs a C++ compiler.
test-simulated: setup
	$(PYTEST) --device sim $(PYTEST_ARGS)

# Installs nothing, and runs in the Python that is there.
test-cuda:
	$(PYTHON) -m tests.cuda_report $(PYTEST_ARGS)

# $(1) names the environment and $(2) is the torch to put in it. timm is only here, since it needs torchvision, which
# cannot be imported beside a CPU build of torch.
define setup_with
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-$(1)
	$(BIN)/uv pip install --quiet --python .venv-$(1) --upgrade-package torch "$(2)" timm --editable ".[dev]"
	.venv-$(1)/bin/python -m tests.preload
endef

define test_with
	.venv-$(1)/bin/python -m pytest -n 2 --dist worksteal $(2) $(PYTEST_ARGS)
	.venv-$(1)/bin/python -m pytest -n 2 --dist worksteal --device sim $(3) $(PYTEST_ARGS)
endef

# The first import of the tests compiles the simulator, and the bytecode of all that they use.
setup-%: export TEST_DEVICE = sim

setup-simulator: setup
	$(BIN)/python -m tests.preload

setup-oldest: setup
	$(call setup_with,oldest,torch==2.11.*)

setup-newest: setup
	$(call setup_with,newest,torch)

# The oldest versions that pyproject.toml allows. tests/test_tooling.py checks that the two files agree.
FLOOR_PYTHON ?= 3.10
FLOORS := torch==2.11.0 lightning==2.6.6 pytorch-lightning==2.6.6 jsonargparse==4.39.0
FLOORS_VENV ?= .venv-floors

# uv finds that Python or downloads it. FLOOR_PYTHON may also be the path of one.
setup-floors: setup
	$(BIN)/uv venv --quiet --allow-existing --python $(FLOOR_PYTHON) $(FLOORS_VENV)
	$(BIN)/uv pip install --quiet --python $(FLOORS_VENV) $(FLOORS) --editable ".[dev]"
	$(FLOORS_VENV)/bin/python -m tests.preload

test-floors: setup-floors
	$(FLOORS_VENV)/bin/python -m pytest -n 3 --dist worksteal -m "not slow" $(PYTEST_ARGS)

test-versions: test test-slow test-simulated setup-oldest setup-newest
	$(call test_with,oldest)
	$(call test_with,newest)

test-newest: setup-newest
	$(call test_with,newest,-m quick,-m "essential or (quick and not device)")

test-newest-all: setup-newest
	$(call test_with,newest)

test-package: setup
	TORCH="$(TORCH)" PYTHON="$(abspath $(BIN))/python" .ci/test-package

# Needs root, for the network namespaces. SUITES="step accumulate" runs only those.
bench: setup
	command -v tc >/dev/null || { apt-get update && apt-get install --yes iproute2; }
	$(BIN)/python -m benchmarks.link $(SUITES)

LIBRARY_PINS := benchmarks/libraries/requirements.txt benchmarks/libraries/overrides.txt

# It has the package's requirements but not the package, which comes from the checkout.
.venv-libraries/.ready: pyproject.toml $(LIBRARY_PINS) | setup
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-libraries
	$(BIN)/uv pip install --quiet --python .venv-libraries --requirements pyproject.toml \
		--requirements benchmarks/libraries/requirements.txt --overrides benchmarks/libraries/overrides.txt
	touch $@

# LIBRARIES="darts litgpt" runs only those. pyannote.audio needs FFmpeg.
bench-libraries: .venv-libraries/.ready
	.venv-libraries/bin/python -m benchmarks.libraries --split $(LIBRARIES)
