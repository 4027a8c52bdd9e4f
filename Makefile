PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
# uv does not read pip's settings, so a mirror that is set for pip is handed on.
FROM_PIP = $(shell $(BIN)/python -P services/node_daemon/elastrain_node_daemon/packages/pip_settings.py $(1))
UV = $(call FROM_PIP,UV_DEFAULT_INDEX) $(BIN)/uv
# Without bytecode, a worker's first start takes four times as long.
INSTALL = $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode
COMPILE = $(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
MKDOCS = NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs

.PHONY: install demo test quick lint tools compose compose-test gpu-check docs protos references pins

install: .venv/installed

demo: .venv/installed$(if $(filter --torch,$(FLAGS)),-torch)
	$(BIN)/elastrain demo $(FLAGS)

test: lint tools
	$(BIN)/pytest --numprocesses 3 --dist loadfile

quick: .venv/installed-dev tools
	$(BIN)/pytest -q -m "not slow" --numprocesses 3 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/formats/released-protos.binpb
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python scripts/generate_protos.py --check
	scripts/generate_sdks.sh --check
	$(BIN)/python scripts/generate_references.py --check
	$(MKDOCS) build --strict

# It needs only Docker, or ENGINE=podman. FLAGS=--gpu gives a node this machine's GPUs.
compose:
	deploy/up.sh $(FLAGS)

compose-test: .venv/installed-dev tools
	CI=true $(BIN)/pytest --capture=no tests/compose/test_stack.py

# It installs nothing. It takes PYTHON if that is given, or else .venv if there is one, or else python3.
gpu-check:
	PYTHONPATH=$(CURDIR)/runtime$${PYTHONPATH:+:$$PYTHONPATH} \
		$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),python3),$(PYTHON)) \
		-m elastrain_runtime.gpu_check $(FLAGS)

docs: .venv/installed-dev
	$(MKDOCS) serve

tools:
	@scripts/fetch_tools.sh
	@scripts/fetch_client_tools.sh
	@scripts/fetch_container_tools.sh

protos: .venv/installed-dev
	$(BIN)/python scripts/generate_protos.py
	scripts/generate_sdks.sh

references: .venv/installed-dev
	$(BIN)/python scripts/generate_references.py

pins: $(BIN)/uv
	$(COMPILE) pyproject.toml --group dev --output-file requirements-dev.txt
	$(COMPILE) pyproject.toml --constraints requirements-dev.txt --output-file requirements.txt
	@# Which CUDA libraries PyTorch needs, if any, depends on the build that a machine gets.
	$(COMPILE) --group torch --constraints requirements-dev.txt --output-file requirements-torch.txt
	sed -i -E '/^(nvidia-|cuda-|triton)/d' requirements-torch.txt

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Elastrain needs Python 3.11, 3.12 or 3.13. Name one with PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: requirements.txt pyproject.toml | $(BIN)/uv
	@echo "Installing into .venv. The first time, this downloads about 1 GB."
	@$(INSTALL) --requirements requirements.txt --editable .
	@$(BIN)/python -m compileall -q sdk/python cluster runtime services
	@touch $@

.venv/installed-torch: requirements-torch.txt .venv/installed
	@$(call FROM_PIP,UV_FIND_LINKS) $(INSTALL) --requirements requirements-torch.txt
	@touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed-torch
	@$(INSTALL) --requirements requirements-dev.txt
	@touch $@
