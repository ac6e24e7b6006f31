PYTHON ?= python3
BIN := .venv/bin
PEERS ?= .venv-peers
LOWEST ?= .venv-lowest
BENCH = $(PEERS)/bin/python -m
# The benchmarks fetch their data from the Hugging Face hub, unless DATA="--fashion DIR --mnist DIR --cifar DIR".
# `python -m bench.robust` also takes --flowers DIR.
DATA ?=

OTHER_PRECISION = import torch; from keyfold.core.shortcuts import has_fast_bfloat16 as on; print(int(not on(torch.device('cpu'))))

.PHONY: demo docs test test-download test-other-precision test-lowest lint bench gpu gpu-tables

demo: .venv/ready
	$(BIN)/keyfold demo --out demo

docs: .venv/ready
	$(BIN)/python scripts/api_reference.py

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# Fetches 47 MB of published weights.
test-download: .venv/ready
	$(BIN)/pytest -q -m download tests/training/test_pretrained.py

# Runs the tests of the attacks' and the audit's strength in the precision that `make test` does not use here.
test-other-precision: .venv/ready
	KEYFOLD_BFLOAT16=$$($(BIN)/python -c "$(OTHER_PRECISION)") $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile \
		tests/core tests/attacks/test_optimum.py tests/attacks/test_behaviour.py tests/evaluation/test_autoattack.py

test-lowest: $(LOWEST)/ready
	$(LOWEST)/bin/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Finished measurements are kept in bench/.cache, so it goes on after an interruption.
bench: $(PEERS)/ready
	$(BENCH) bench.overhead
	$(BENCH) bench.calls
	$(BENCH) bench.attacks $(DATA) --models grey
	$(BENCH) bench.attacks $(DATA) --models grey-robust --attacks pgd-linf pgd-l2 apgd-linf apgd-l2
	$(BENCH) bench.attacks $(DATA) --models colour --attacks fgsm pgd-linf apgd-linf deepfool-l2 fmn-l2 ddn
	$(BENCH) bench.attacks $(DATA) --models colour-robust --attacks pgd-linf apgd-linf
	$(BENCH) bench.attacks $(DATA) --models grey --attacks fgsm pgd-linf deepfool-l2 --batches 1 2000
	$(BENCH) bench.audit $(DATA)
	$(BENCH) bench.threats $(DATA)
	$(BENCH) bench.audit_checks $(DATA)
	$(BENCH) bench.trainers $(DATA)
	$(BENCH) bench.sweep

GPU = $(DATA) --device cuda
CIFAR ?= cifar10

gpu: $(PEERS)/ready
	OMP_NUM_THREADS=1 $(BENCH) pytest -q -m cuda -n auto --maxprocesses 8 --ignore tests/test_distributed.py
	$(BENCH) bench.robust $(GPU) --only 'GPU: ResNet18:'
	$(BENCH) bench.attacks $(GPU) --models colour-robust resnet-robust --attacks pgd-linf apgd-linf --batches 1000 --channels-last
	$(BENCH) bench.steps

gpu-tables: $(PEERS)/ready
	$(BENCH) bench.robust --cifar $(CIFAR) --device cuda --only 'GPU: (CIFAR-10|ResNet18, long)'
	$(BENCH) keyfold reproduce kda --data $(CIFAR) --scale gpu --device cuda --out results/kda
	$(BENCH) keyfold reproduce dat --data $(CIFAR) --scale gpu --device cuda --out results/dat

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@

# The lowest version of each dependency that pyproject.toml allows.
$(LOWEST)/ready: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q torch==2.13.0 uv pytest pytest-xdist hypothesis grimp
	$(LOWEST)/bin/uv pip compile -q pyproject.toml --python $(LOWEST) --resolution lowest-direct --no-deps \
		--extra serve --extra onnx --extra ray --no-emit-package torch > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install -q -r $(LOWEST)/lowest.txt PyWavelets -e .
	touch $@

# The peers need torchvision, and so another build of torch. keyfold joins them, so that all run on the same one.
$(PEERS)/ready: pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q torch==2.14.1 torchvision==0.29.1
	$(PEERS)/bin/pip install -q foolbox pyautoattack adversarial-robustness-toolbox packaging 'setuptools<80' wheel pytest pytest-xdist hypothesis PyWavelets
	$(PEERS)/bin/pip install -q --no-deps torchattacks adv-lib
	$(PEERS)/bin/pip install -q --no-build-isolation visdom
	$(PEERS)/bin/pip install -q -e '.[serve,onnx,timm,transformers]'
	touch $@
