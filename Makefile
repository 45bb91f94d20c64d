PYTHON ?= python3
LABEL_STUDIO_PYTHON ?= python3.13
LABEL_STUDIO := .venv-label-studio/bin/label-studio
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --only-binary :all:
# They get their own process, since OpenVINO loads native plugins and a thread pool that outlive them.
OPENVINO_TESTS := tests/plugins/test_onnx_export.py
LOCK_FILE := constraints/dev.txt
INSTALL_LOCKED := $(PIP_INSTALL) --constraint $(LOCK_FILE) --build-constraint $(LOCK_FILE)
RESOLVE := $(PIP_INSTALL) --dry-run --ignore-installed --quiet --report -

.PHONY: demo test test-gpu benchmark-gpu test-install test-label-studio test-onnx test-published lint docs lock

demo: .venv/.installed
	$(BIN)/petdino detect examples/images/coins.png --box coin=181,101,229,147 --model lite --out out/demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal --ignore $(OPENVINO_TESTS)
	$(BIN)/pytest $(OPENVINO_TESTS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest tests/core/test_cuda_backend.py tests/core/test_reference.py tests/core/test_pet_dino.py \
		tests/core/test_training_step.py tests/core/test_training_synchronization.py tests/cli/test_train_workers.py

benchmark-gpu: .venv/.installed-dev
	$(BIN)/python tests/benchmarks/gpu_speed.py
	$(BIN)/python tests/benchmarks/training_speed.py --device cuda --precision bf16 --side 800 --batch 4 --steps 10

test-install: .venv/.installed-dev
	$(BIN)/pytest -m plain_install tests/test_plain_install.py

test-label-studio: .venv/.installed-dev $(LABEL_STUDIO)
	LABEL_STUDIO_EXECUTABLE=$(LABEL_STUDIO) $(BIN)/pytest -m label_studio tests/plugins/test_label_studio_server.py

test-onnx: .venv/.installed-dev .venv-onnxruntime/.installed
	ONNX_RUNTIME_PYTHON=.venv-onnxruntime/bin/python $(BIN)/pytest -m onnx tests/plugins/test_onnx_*.py

test-published: .venv/.installed-dev
	$(BIN)/pytest -m published tests/test_published.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python tests/reference_pages.py

# Pin the latest releases. plain.txt is for test-install: without transformers, a newer tokenizers resolves.
lock: | $(BIN)/python
	$(RESOLVE) ".[dev]" | $(BIN)/python constraints/format_report.py $(LOCK_FILE)
	$(RESOLVE) . | $(BIN)/python constraints/format_report.py constraints/plain.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Label Studio does not run on Python 3.15.
$(LABEL_STUDIO):
	$(LABEL_STUDIO_PYTHON) -m venv .venv-label-studio
	.venv-label-studio/bin/pip install --no-compile --prefer-binary "label-studio==1.23.*"

# ONNX Runtime has no wheel for Python 3.15.
.venv-onnxruntime/.installed:
	python3.14 -m venv $(@D)
	$(@D)/bin/pip install --only-binary :all: "onnxruntime>=1.32" pillow
	touch $@

.venv/.installed: pyproject.toml $(LOCK_FILE) | $(BIN)/python
	$(INSTALL_LOCKED) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml $(LOCK_FILE) | $(BIN)/python
	$(INSTALL_LOCKED) --editable ".[dev]"
	touch $@ .venv/.installed
