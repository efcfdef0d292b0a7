PYTHON ?= python3
LEROBOT_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# A Jetson's TensorRT belongs to the system's Python.
VENV_FLAGS := $(if $(wildcard /etc/nv_tegra_release),--system-site-packages)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# JetPack 6's pip 22.0.2 lets the system's old setuptools and NumPy hide those that a build asks for.
UPGRADE_PIP := -m pip install --quiet 'pip>=23.1'
REPORT ?= gpu-report.md
WHEELS ?= .wheels

.PHONY: install demo test test-compiler test-export test-gpu test-gpu-offline test-heavy test-invariants test-ros lint wheel-check

# Only what converting and serving need. Afterwards: . .venv/bin/activate
install: $(VENV)/.installed

# Where the simulator does not install, the demo replays a recording and says why.
demo: $(VENV)/.installed
	-$(MAKE) --no-print-directory $(VENV)/.installed-sim
	$(BIN)/taktd demo

test: $(VENV)/.installed-dev $(VENV)/.vendor-apis
	$(BIN)/python -m pytest --numprocesses 2 --ignore tests/compiler -m 'not heavy'

# Each family at each precision, SAM's published weights, and whole commands over the GPU's doubles.
test-heavy: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --ignore tests/compiler -m heavy --timeout 600

# Every GPU graph through NVIDIA's compiler, and ONNX's checker and evaluator. It needs no GPU.
test-compiler: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 tests/compiler

# The controller's invariants in 100,000 sequences of faults, of which `make test` tries 300. It takes 20 minutes.
test-invariants: $(VENV)/.installed-dev
	TAKTD_SEQUENCES=100000 $(BIN)/python -m pytest tests/robots/control/test_invariants.py

# `taktd ros` among real ROS 2 nodes, in a network namespace that has only loopback. It needs x86-64 and iproute2.
test-ros: $(VENV)/.installed-dev $(VENV)-ros/.installed
	bash tests/ros/isolated $(VENV)-ros $(BIN)/python -m pytest tests/ros

# What needs PyTorch and LeRobot, which are kept out of taktd's own environment.
test-export: $(VENV)-export/.installed
	$(VENV)-export/bin/python -m pytest --noconftest tests/tools

# On a machine with a GPU. An extra that does not install is reported, and the others are still tested.
test-gpu:
	@if $(MAKE) --no-print-directory $(VENV)/.installed-gpu; then \
		$(BIN)/python tools/hardware/gpu_report.py $(REPORT) $(BUNDLES); \
	else \
		echo "taktd could not be installed from the network. Trying with the packages that $(PYTHON) has." >&2; \
		$(MAKE) --no-print-directory test-gpu-offline; \
	fi

# With the packages that $(PYTHON) has, PyTorch among them, and with the wheels in $(WHEELS) for those that it lacks.
test-gpu-offline:
	$(PYTHON) tools/hardware/offline_venv.py $(VENV)-offline $(WHEELS)
	$(VENV)-offline/bin/python tools/hardware/gpu_report.py $(REPORT) $(BUNDLES)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file plugins/lerobot/pyproject.toml
	$(BIN)/lint-imports

wheel-check: $(VENV)/.installed-dev
	bash .ci/check-wheel $(abspath $(BIN)/python)

$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard setup.py engines/backends/native/src/*)
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/python $(UPGRADE_PIP)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-sim: $(VENV)/.installed
	$(INSTALL) '.[sim]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) '.[dataset,dev,rtx,sim]'
	touch $@

# This file is never made, so that an extra which failed is tried again.
$(VENV)/.installed-gpu: $(VENV)/.installed
	$(INSTALL) '.[dev]'
	-$(BIN)/python -m pip install --quiet --editable '.[cuda]'
	-$(BIN)/python -m pip install --quiet --editable '.[tensorrt]'
	-$(BIN)/python -m pip install --quiet --editable '.[rtx]'
	-PATH="$$PATH:/usr/local/cuda/bin" $(BIN)/python -m pip install --quiet --editable '.[pycuda]'

# Without the constraints: LeRobot needs an older NumPy.
$(VENV)-export/.installed: pyproject.toml plugins/lerobot/pyproject.toml
	$(LEROBOT_PYTHON) -m venv $(VENV)-export
	$(VENV)-export/bin/python $(UPGRADE_PIP)
	$(VENV)-export/bin/python -m pip install --quiet --editable '.[dataset,export,lerobot]' --editable plugins/lerobot \
		'lerobot[diffusion,feetech,peft,pusht,smolvla,training]==0.6.1' torch==2.11.0 dm-tree pytest pytest-timeout
	touch $@

$(VENV)-ros/.installed: tests/ros/requirements.txt | $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(VENV)-ros
	$(BIN)/python -m pip --python $(VENV)-ros install --quiet --no-deps --only-binary :all: --requirement $<
	touch $@

$(VENV)/.vendor-apis: $(VENV)/.installed tools/hardware/vendor_apis.py
	$(BIN)/python tools/hardware/vendor_apis.py fetch $(VENV)/vendor-apis
	touch $@
