# The everyday commands. Each sets up what it needs in .venv and build/, and puts the compiled
# operators beside the Python package.
#
#   PYTHON   the interpreter whose packages are reused
#   PRESET   one from CMakePresets.json
#   JOBS     how many tests run at once
#   CMAKE_ARGS, PYTEST_ARGS, BENCH_ARGS, SANITIZE_ARGS   passed on

PYTHON ?= python3
PRESET ?= dev
JOBS ?= 2

BUILD := build/$(PRESET)
RUN := PATH="$(CURDIR)/.venv/bin:$$PATH"
CXX_SOURCES = $(shell find benchmarks examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*')
CUDA_INCLUDE = $(shell sed -n 's|^CUDAToolkit_BIN_DIR:PATH=\(.*\)/bin$$|\1/include|p' \
	$(BUILD)/CMakeCache.txt)

.PHONY: demo test sanitize wheel check-installation bench build lint format clean
.NOTPARALLEL:

demo: .venv/has-dependencies
	@if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; \
	then $(MAKE) build; else echo "PyTorch finds no GPU, so the kernels are not built."; fi
	.venv/bin/python -m freenorm demo

bench: build
	.venv/bin/python -m freenorm bench $(BENCH_ARGS)

test: TESTS := ON
test: .venv/has-test build
	$(RUN) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses $(JOBS) $(PYTEST_ARGS)

sanitize: .venv/has-test
	$(MAKE) build PRESET=sanitize
	.venv/bin/python scripts/sanitize.py $(SANITIZE_ARGS)

wheel: .venv/has-wheel
	$(RUN) .venv/bin/python scripts/build_wheel.py

check-installation:
	$(PYTHON) scripts/check_installation.py

build: .venv/has-dependencies
	$(RUN) cmake --preset $(PRESET) -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
		-DFREENORM_TESTS=$(or $(TESTS),OFF) $(CMAKE_ARGS)
	$(RUN) cmake --build $(BUILD)
	rm -f python/freenorm/*.so
	$(RUN) cmake --install $(BUILD) --component python --prefix python

lint: TESTS := ON
lint: .venv/has-test .venv/has-lint build
	@echo clang-format
	@$(RUN) clang-format --dry-run --Werror $(CXX_SOURCES)
	$(RUN) ruff format --check
	$(RUN) ruff check
	.venv/bin/python -m mypy
	$(RUN) run-clang-tidy.py -quiet -p $(BUILD) '^$(CURDIR)/(benchmarks|src|tests)/.*\.cpp$$'
	$(if $(CUDA_INCLUDE),$(RUN) clang-tidy --quiet --header-filter=examples/cpp examples/cpp/*.cpp \
		-- -std=c++20 -Iinclude -isystem $(CUDA_INCLUDE))

format: .venv/has-lint
	@$(RUN) clang-format -i $(CXX_SOURCES)
	$(RUN) ruff check --select I --fix
	$(RUN) ruff format

clean:
	rm -rf build python/freenorm/*.so

.venv/has-%: pyproject.toml
	$(PYTHON) scripts/prepare_environment.py .venv $*
	touch $@
