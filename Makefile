# Every target but gpu-check and gpu-trial sets up what it needs, in .venv/ and build/.
PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Or each process would compile all of torch again.
unexport PYTHONDONTWRITEBYTECODE
# uv does not read pip's settings, so hand it the user's mirror.
export UV_DEFAULT_INDEX ?= $(or $(PIP_INDEX_URL),$(shell $(PYTHON) -m pip config get global.index-url 2>/dev/null),https://pypi.org/simple)

INSTALL := .venv/bin/uv pip install --python .venv/bin/python
BUILD_TOOLS := scikit-build-core nanobind apache-tvm-ffi cmake ninja
SOURCES := CMakeLists.txt $(shell find cmake include src bindings python -type f -not -path '*/__pycache__/*')
CXX_FILES = $(shell find include src bindings tests benchmarks examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
# One CMake build serves the package and the C++ tests.
BUILD := build/venv

.PHONY: demo native test lint format docs bench sweep gpu-check gpu-trial clean

demo: .venv/dyt.stamp
	.venv/bin/dyt convert distilbert/distilgpt2 -o build/demo --minutes 0 --overwrite

# The command build/native/dyt-onnx. Needs micromamba, mamba or conda, and no Python.
native:
	tools/native.sh

test: .venv/dev.stamp .venv/dyt.stamp
	.venv/bin/cmake $(BUILD) -DDYT_TESTS=ON
	.venv/bin/cmake --build $(BUILD)
	.venv/bin/ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadfile

# Needs clang-format and clang-tidy.
lint: .venv/dev.stamp
	clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	.venv/bin/mypy python/dyt $(wildcard tools/*.py benchmarks/*.py benchmarks/gpu/*.py examples/*.py studies/*/*.py)
	tools/clang-tidy.sh

format: .venv/dev.stamp
	clang-format -i $(CXX_FILES)
	.venv/bin/ruff format

# The manual as a site, in build/site. The tests build it too.
docs: .venv/dev.stamp .venv/dyt.stamp
	.venv/bin/mkdocs build

# Measures everything in docs/measurements/speed.md again. Needs Google Benchmark and an idle machine.
bench: .venv/dev.stamp .venv/dyt.stamp
	benchmarks/run.sh

# Every float through every squash: several minutes.
sweep: .venv/dyt.stamp
	.venv/bin/cmake $(BUILD) -DDYT_TESTS=ON
	.venv/bin/cmake --build $(BUILD) --target core_test
	$(BUILD)/tests/cpp/core_test --gtest_also_run_disabled_tests --gtest_filter='*EveryFloat*'

# On a machine with a GPU, with what is installed there and no network. See docs/guides/run-on-a-gpu.md.
gpu-check:
	PYTHON=$(PYTHON) tools/gpu-check.sh

# The same, and a GPT-2 of real size: trained against its control, then converted.
gpu-trial:
	PYTHON=$(PYTHON) tools/gpu-check.sh build models cases layer sanitize bench

clean:
	rm -rf .venv build

# A new build folder needs the package built in it again.
$(BUILD)/made.stamp:
	mkdir -p $(BUILD)
	touch $@

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/cli.stamp: pyproject.toml | .venv/bin/uv
	$(INSTALL) -r pyproject.toml --extra cli $(BUILD_TOOLS)
	touch $@

.venv/dev.stamp: .venv/cli.stamp
	$(INSTALL) -r pyproject.toml --extra dev
	touch $@

.venv/dyt.stamp: .venv/cli.stamp $(SOURCES) $(BUILD)/made.stamp
	$(INSTALL) --no-deps --no-build-isolation --reinstall . -C build-dir=$(BUILD)
	touch $@
