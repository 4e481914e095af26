# Every target sets up what it needs in .venv, and needs only python3 and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installing compiles nothing, so that the demo and the linters need not wait for that.
INSTALL := HALDEN_BUILD=python $(BIN)/uv pip install --quiet --python $(BIN)/python --no-sources -e core
# Brings the compiled modules up to date if it can, and prints `compiled` or `python`.
COMPILE := $(BIN)/python core/tools/compile_runtime.py
PROJECTS := pyproject.toml core/pyproject.toml $(wildcard plugins/*/pyproject.toml)
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal
# Those left out start many processes, to test what is the same in both builds.
RUNTIME_TESTS := $(addprefix tests/,runtime interop channels trace bundle plugins) \
	$(addprefix --ignore=tests/,channels/test_mpi.py channels/test_heat.py plugins/test_cli.py) \
	tests/conformance/test_suite.py --deselect 'tests/conformance/test_suite.py::test_the_suite_passes[kernels-cpu]'
# The tests start hundreds of interpreters, and each would compile NumPy and halden again.
unexport PYTHONDONTWRITEBYTECODE
# In each of them, OpenBLAS's threads would spin for a tenth of a second after NumPy's import.
export OPENBLAS_NUM_THREADS ?= 1

# The vendors' packages are large, so the demo takes them only where there is such a GPU.
DEMO_PLUGINS := cpu vulkan $(if $(wildcard /dev/nvidiactl /dev/dxg),cuda) $(if $(wildcard /dev/kfd),hip)

.PHONY: demo test test-python test-3.14 test-hip hip-graph hip-stream hip-own lint setup wheels clean

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/heat.py $(ARGS)

# Everything on the compiled build, and then the runtime's tests on the Python one. There is only
# one run where nothing can be compiled, or where ARGS chooses the tests.
test: $(VENV)/setup.stamp
	@build=$$($(COMPILE)) && echo "Testing the $$build build." && \
	HALDEN_BUILD=$$build $(BIN)/python -m pytest $(PYTEST_ARGS) $(ARGS) && \
	if [ $$build = compiled ] && $(if $(ARGS),false,true); then \
		$(MAKE) --no-print-directory test-python; \
	fi

test-python: $(VENV)/setup.stamp
	HALDEN_BUILD=python $(BIN)/python -m pytest $(PYTEST_ARGS) $(RUNTIME_TESTS) $(ARGS)

# What depends most on the interpreter: reading kernels' source, signals, forks and a few kernels.
NEWEST := build/python3.14
test-3.14: $(NEWEST)/setup.stamp
	HALDEN_BUILD=python $(NEWEST)/bin/python -m pytest $(PYTEST_ARGS) $(ARGS) \
		$(addprefix tests/language/test_,captures.py source.py refusals.py programs.py) \
		$(addprefix tests/runtime/test_,life_cycle.py finalizers.py call_arguments.py) \
		tests/test_api_reference.py

# AMD's runtime over simulated GPUs: hip:0 has 64-wide waves, and hip:1 has 32-wide ones.
RIG := $(BIN)/python tests/hip/rig/run.py
test-hip: setup
	$(MAKE) --no-print-directory --jobs 3 --output-sync hip-graph hip-stream hip-own

hip-graph:
	$(RIG) -m halden check 'hip:0?command_buffer=graph' -q $(ARGS)

# What an item computes alone, and the largest launches, depend on neither the mode nor the width.
hip-stream:
	HIP_RIG_DELAY_SEED=1 $(RIG) -m halden check 'hip:1?command_buffer=stream' -q \
		-m 'not large' -k 'not (test_math.py or kernel_arithmetic or kernel_values or kernel_random)' $(ARGS)

hip-own:
	$(RIG) -m pytest tests/hip/on_rig -q $(ARGS)
	$(RIG) -m pytest tests/bundle/test_version1.py -k hip -q

lint: $(VENV)/setup.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict

setup: $(VENV)/setup.stamp
	@build=$$($(COMPILE)) && echo "The $$build build is ready."

wheels: $(BIN)/uv
	$(BIN)/uv build --all-packages

clean:
	rm -rf $(VENV) build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache core/src/halden/_compiled

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("halden needs Python 3.11 or newer: run make PYTHON=/path/to/python3")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/demo.stamp: $(PROJECTS) | $(BIN)/uv
	$(INSTALL) $(addprefix -e plugins/,$(DEMO_PLUGINS)) -e '.[examples]'
	@touch $@

$(VENV)/setup.stamp: $(PROJECTS) | $(BIN)/uv
	$(INSTALL) $(addprefix -e ,$(wildcard plugins/*)) -e '.[all]' --group test --group lint
	@touch $@

$(NEWEST)/setup.stamp: $(PROJECTS) | $(BIN)/uv
	micromamba create --quiet --yes --prefix $(CURDIR)/$(NEWEST) --override-channels --channel conda-forge python=3.14
	HALDEN_BUILD=python $(BIN)/uv pip install --quiet --python $(NEWEST)/bin/python --no-sources \
		-e core -e plugins/cpu hypothesis pytest pytest-timeout pytest-xdist
	@touch $@
