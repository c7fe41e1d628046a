PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip --disable-pip-version-check
TORCH = 2.13.0

.PHONY: demo test test-slow lint docs check format install install-dev install-peers test-oldest test-package

# Train SDAC, save its zip under logs/, and print its score.
demo: install
	$(VENV)/bin/sb3-extra train --env Pendulum-v1

test: install-dev
	$(VENV)/bin/python -m pytest -n 2 -q -m "not slow"

test-slow: install-dev
	$(VENV)/bin/python -m pytest -q -m slow

lint: install-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: install-dev
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .

docs: install-dev
	$(VENV)/bin/mkdocs build --strict --quiet

check: test test-slow lint docs test-oldest test-package test-postgres

# What leans most on SB3, on the oldest SB3 that pyproject.toml allows, installed beside the current one.
OLDEST = $(shell sed -n 's/.*"stable-baselines3>=\([0-9.]*\).*/\1/p' pyproject.toml)
test-oldest: install-dev
	$(PIP) install -q --no-deps --upgrade --target $(VENV)/oldest stable-baselines3==$(OLDEST) sb3-contrib==$(OLDEST)
	PYTHONPATH=$(abspath $(VENV))/oldest $(VENV)/bin/python -m pytest -n 2 -q tests/contract/test_training.py tests/saving/test_zips.py

test-package: install-dev
	sh tests/package.sh $(abspath $(VENV))/bin/python

install: $(VENV)/installed
install-dev: $(VENV)/installed-dev

# The benchmarks have an environment of their own, so that nothing else needs SBX or Tianshou.
install-peers:
	$(MAKE) VENV=.venv-peers .venv-peers/with-torch
	.venv-peers/bin/python -m pip --disable-pip-version-check install -q -e ".[envs]" -r benchmarks/requirements.txt

$(VENV)/installed: pyproject.toml | $(VENV)/with-torch
	$(PIP) install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/with-torch
	$(PIP) install -q -e ".[agents,data,dev,envs,onnx,postgres,ray]"
	touch $@ $(VENV)/installed

# On Linux, plain `pip install torch` brings gigabytes of CUDA. With no GPU, take the CPU build: from pip's own sources
# if they have it, or else through uv, which knows where PyTorch publishes it. If both fail, the usual build will do.
$(VENV)/with-torch:
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	test "$$(uname)" != Linux || nvidia-smi >/dev/null 2>&1 \
		|| $(PIP) install -q "torch==$(TORCH)+cpu" 2>/dev/null \
		|| { $(PIP) install -q uv && $(VENV)/bin/uv pip install -q -p $(VENV)/bin/python --torch-backend cpu "torch==$(TORCH)"; } \
		|| echo "No CPU build of torch could be had, so pip will choose one."
	touch $@

include postgres.mk
