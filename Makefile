PYTHON ?= python3
VENV ?= .venv
REPORT ?= reports/gpu
CARD ?= sm_90
COMMAND ?= python $(PYTEST) -m "not host" $(ARGS)
FLOOR_VENV = .venv-floor
SANITIZED = build/sanitized
# Triton 3.6's interpreter does not run on a newer NumPy.
FLOOR = torch==2.11.0 transformers==5.17.0 'numpy<2.4'
SOURCES = pyproject.toml setup.py CMakeLists.txt $(wildcard cmake/* csrc/*.* csrc/cpu/*)
PYTEST = -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-floor test-floor-short test-sanitized emulate test-emulated-short sweep lint bench bench-short gpu-report

demo: $(VENV)/installed
	$(VENV)/bin/mlmfast demo

test: $(VENV)/installed
	$(VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/installed
	$(VENV)/bin/python $(PYTEST) -m slow $(ARGS)

test-floor: $(FLOOR_VENV)/installed
	$(FLOOR_VENV)/bin/python $(PYTEST) $(ARGS)

# What most depends on torch's, Triton's and transformers' versions.
test-floor-short: $(FLOOR_VENV)/installed
	$(FLOOR_VENV)/bin/python $(PYTEST) tests/models/test_heads.py tests/models/test_probe.py \
		tests/models/test_imports.py tests/models/test_trainer.py tests/training/test_step.py \
		-k "not test_heads or test_outputs_loss and not torch" $(ARGS)

# The CPU kernels' tests, on a copy of the package whose native module has AddressSanitizer and UBSan. Python has
# neither, so their runtime is preloaded, and C++'s after it so that it can follow exceptions.
test-sanitized: $(VENV)/installed
	rm -rf $(SANITIZED)/mlmfast $(SANITIZED)/tests
	mkdir -p $(SANITIZED)
	cp -r mlmfast tests pyproject.toml $(SANITIZED)
	rm -f $(SANITIZED)/mlmfast/kernels/_native*.so
	PATH=$(abspath $(VENV))/bin:$$PATH; \
	cmake -G Ninja -S . -B $(SANITIZED)/cmake -DMLMFAST_SANITIZE=ON -DMLMFAST_CUDA=OFF -DCMAKE_CXX_COMPILER=g++ \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $(SANITIZED))/mlmfast/kernels \
		-DPython_EXECUTABLE=$$(command -v python) -Dpybind11_DIR=$$(python -m pybind11 --cmakedir) \
		&& cmake --build $(SANITIZED)/cmake
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(abspath $(VENV))/bin/python -m pytest -q --capture=sys tests/kernels/test_kernels.py \
		tests/kernels/test_cpu_kernels.py tests/inference/test_prepared.py \
		-k "baseline or avx or test_cpu_kernels" $(ARGS)

# Builds the emulated card, and runs COMMAND on it: by default, the suite.
emulate: $(VENV)/installed
	$(VENV)/bin/python -m tests.emulator --card $(CARD) $(COMMAND)

test-emulated-short: $(VENV)/installed
	CUDA_VISIBLE_DEVICES=0,1 $(VENV)/bin/python -m tests.emulator python $(PYTEST) -m "short and not host" --fail-skips $(ARGS)

# Every entry of every launch table, under the newest Triton and the oldest. `make -j2 sweep` runs two at a time.
sweep: sweep-sm_80 sweep-sm_86 sweep-sm_90 sweep-sm_100
sweep-%: $(VENV)/installed $(FLOOR_VENV)/installed
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m tests.emulator --card $* python -m tests.emulator.sweep $(ARGS)
	OMP_NUM_THREADS=1 $(FLOOR_VENV)/bin/python -m tests.emulator --card $* python -m tests.emulator.sweep $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable '.[runtimes]'
	$(VENV)/bin/python -m pytest benchmarks --benchmark-quiet $(ARGS)

# The CPU comparison that CI prints. It never fails on a time, and leaves out compiled stock, which takes minutes.
bench-short: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q benchmarks/test_step.py::test_forward_and_backward --benchmark-quiet \
		--device=cpu --rounds=2 --peers=transformers --report=reports/short
	$(VENV)/bin/python -m benchmarks.report reports/short.json --beside-committed

# Installs nothing: it uses the Python and the packages that the machine has.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report --output $(REPORT) $(STAGES)

$(VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

$(FLOOR_VENV)/installed: $(SOURCES)
	test -d $(FLOOR_VENV) || $(PYTHON) -m venv $(FLOOR_VENV)
	$(FLOOR_VENV)/bin/python -m pip install --quiet --editable '.[test]' $(FLOOR)
	touch $@
