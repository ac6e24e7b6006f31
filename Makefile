PYTHON ?= python3
BIN := .venv/bin
PEERS ?= .venv-peers

.PHONY: demo test lint bench gpu

demo: .venv/ready
	$(BIN)/keyfold demo --out demo

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# The peers need torchvision, and so another build of torch. keyfold joins them, so that all run on the same one.
$(PEERS)/ready: pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q torch==2.14.1 torchvision==0.29.1
	$(PEERS)/bin/pip install -q foolbox pyautoattack adversarial-robustness-toolbox packaging 'setuptools<80' wheel
	$(PEERS)/bin/pip install -q --no-deps torchattacks adv-lib
	$(PEERS)/bin/pip install -q --no-build-isolation visdom
	$(PEERS)/bin/pip install -q -e '.[serve,onnx,hub,timm,transformers]'
	touch $@
