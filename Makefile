PYTHON ?= python3
VENV   ?= .venv
BIN    := $(VENV)/bin

# Passed to build_ggml.py, as in `make setup BUILD_FLAGS="--backend cpu"`.
BUILD_FLAGS ?=
# The cards that `make cuda-wheel` builds for.
CUDA_ARCH ?= 80,86,89,90,120

.PHONY: setup demo test test-slow test-exhaustive test-oldest check-rocm check-windows check-arm cross-compile cuda-wheel windows-wheel lint clean

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sdrt needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $(BIN)/python; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[serve]' setuptools
	@command -v cmake >/dev/null || $(BIN)/python -m pip install --quiet cmake ninja
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

# The tests load a few files of these oracles, which need none of their many dependencies.
$(VENV)/.oracles: $(VENV)/.installed-test tests/oracles.txt
	$(BIN)/python -m pip install --quiet --no-deps --requirement tests/oracles.txt
	@touch $@

setup: $(VENV)/.installed
	$(BIN)/python build_ggml.py $(BUILD_FLAGS)
	@for extra in $$(grep -Pohs '"extra": "\K\w+' sdrt/_native/*.json); do \
	  $(MAKE) --no-print-directory --silent $(VENV)/.installed-$$extra || exit; done

out/ddpm-cifar10-f16.gguf: | setup
	$(BIN)/sdrt convert google/ddpm-cifar10-32 --type f16 -o $@

demo: out/ddpm-cifar10-f16.gguf
	$(BIN)/sdrt generate -m $< --batch-count 32 --sheet -o out/demo.png

# The tests never start a GPU build. Those that need a card run if `make setup` has built for one.
test: MARKERS = not slow and not exhaustive
test-slow: MARKERS = slow and not exhaustive
test-exhaustive: MARKERS = exhaustive
test test-slow test-exhaustive: BUILD_FLAGS = --backend rpc
test test-slow test-exhaustive: setup $(VENV)/.oracles
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal -m '$(MARKERS)'

# The lower bounds of pyproject.toml go before the environment's own packages, whose pytest plugins may not fit them.
test-oldest: BUILD_FLAGS = --backend rpc
test-oldest: setup $(VENV)/.oracles
	rm -rf build/oldest && mkdir -p build
	$(BIN)/python tests/oldest.py > build/oldest.txt
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target build/oldest --requirement build/oldest.txt
	PYTHONPATH=$(CURDIR)/build/oldest PIP_CONSTRAINT=$(CURDIR)/build/oldest.txt PIP_BUILD_CONSTRAINT=$(CURDIR)/build/oldest.txt \
	  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q -p xdist.plugin --numprocesses auto --maxprocesses 4

check-rocm:
	tests/check_rocm.sh

check-windows check-arm: check-%:
	tests/check_platform.sh $*

# sdrt's own C++ for Windows and for Arm, each with its newest instructions. Nothing is linked or run.
CROSS_FLAGS = -std=c++17 -c -o /dev/null -Wall -Werror -Wno-deprecated-declarations -Wno-psabi -Isdrt/ggml/bridge \
  -Ibuild/generated -isystem vendor/ggml/include -isystem vendor/ggml/src
cross-compile: setup
	for file in sdrt/ggml/bridge/*.cpp sdrt/kernels/cpu/*.cpp sdrt/kernels/cpu/tiles/*.cpp; do \
	  case $$file in */tiles/*) file="-DSDRT_TILES $$file";; esac; \
	  echo "x86_64-w64-mingw32-g++-posix -march=sapphirerapids $$file"; \
	  echo "aarch64-linux-gnu-g++ -march=armv8.2-a+dotprod+i8mm+bf16 $$file"; \
	done | xargs -P 2 -I {} sh -c '{} $(CROSS_FLAGS)'

# The build tag, such as 1cu13, tells this wheel's name from the CPU's.
cuda-wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --verbose --no-deps --wheel-dir dist --config-settings=wheel.build-tag=1cu13 \
	  --config-settings=cmake.define.SDRT_BACKEND=cuda \
	  --config-settings=cmake.define.SDRT_BUILD_FLAGS='--pip-toolkit --arch $(CUDA_ARCH)' .

windows-wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --verbose --no-deps --wheel-dir dist --config-settings=wheel.tags=py3-none-win_amd64 \
	  --config-settings=cmake.define.SDRT_BUILD_FLAGS='--target windows' .

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ggml's own build stays in its cache.
clean:
	rm -rf build out sdrt/_native
