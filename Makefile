PYTHON ?= python3
PIP_ARGS ?=
PYTEST_ARGS ?=
GPU_ARGS ?=
# Test processes; 0 runs the tests one after another in pytest's own.
WORKERS ?= 2
# The images go to $(REGISTRY)/autostage-operator:$(TAG) and $(REGISTRY)/autostage-runtime:$(TAG).
REGISTRY ?=
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
DOCKER_BUILD_ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup
SOURCES = $(shell for folder in */autostage; do printf '%s:' "$$PWD/$${folder%/*}"; done)$(CURDIR)
HAS_TORCH = $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
# .venv serves only where no PYTHON was named and python3 has no torch.
FALLBACK = $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python))
WITH_TORCH = $(or $(if $(FALLBACK),$(shell $(HAS_TORCH) || echo $(FALLBACK))),$(PYTHON))

.PHONY: help demo test test-all test-gpu lint crds dashboards images kind
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile

demo: $(INSTALLED) ## Train a small GPT on two stage pods of a local cluster
	$(BIN)/autostage demo

test: lint ## Run the linters and the tests that are not marked slow
	$(PYTEST) --without-slow $(PYTEST_ARGS)

test-all: lint ## Run the linters and all tests
	$(PYTEST) $(PYTEST_ARGS)

# It installs nothing: which build of torch suits a machine's driver is for its owner to say.
test-gpu: ## Run the GPU tests and benchmarks in your own Python environment
	@PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" $(WITH_TORCH) -m benchmarks.gpu $(GPU_ARGS)

lint: $(INSTALLED) ## Check style, types and import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

crds: $(INSTALLED) ## Regenerate the CRDs and the field reference from the models
	$(BIN)/python -m autostage.api.codegen.crd

dashboards: $(INSTALLED) ## Regenerate the chart's Grafana dashboards
	$(BIN)/python -m scripts.dashboards

images: ## Build both images and push them to REGISTRY
	$(if $(REGISTRY),,$(error REGISTRY is not set; run make images REGISTRY=HOST/PROJECT))
	docker build $(DOCKER_BUILD_ARGS) --target operator --tag $(REGISTRY)/autostage-operator:$(TAG) .
	docker build $(DOCKER_BUILD_ARGS) --target runtime --tag $(REGISTRY)/autostage-runtime:$(TAG) .
	docker push $(REGISTRY)/autostage-operator:$(TAG)
	docker push $(REGISTRY)/autostage-runtime:$(TAG)

kind: $(INSTALLED) ## Build the images and run the end-to-end tests on kind
	DOCKER_BUILD_ARGS='$(DOCKER_BUILD_ARGS)' scripts/test-on-kind $(PYTEST_ARGS)

# torch goes first and alone, so that pip never starts to download a newer one.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed; name one with PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_ARGS) '$(TORCH)'
	$(BIN)/pip install --quiet $(PIP_ARGS) --editable '.[dev]'
	touch $@
