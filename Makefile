# Each target makes the virtual environment that it needs, and renews it when the build changes.
PYTHON ?= python3
ARGS ?=

DEMO := .venv-demo
CORE := .venv-core
LINT := .venv-lint
DOCS := .venv-docs
DEV := .venv
GPU := .venv-gpu
H100 := .venv-h100
BENCHMARKS := kernels scan cells truncation while_loops replaced_scans mjx_policy \
	rules products solves embedding host_calls mujoco_engine diagnosis fit

.PHONY: demo test test-peers test-slow test-h100 test-gpu lint docs notebooks
.PHONY: bench launches check-gpu bench-gpu clean

demo: $(DEMO)/ready
	$(DEMO)/bin/gradkit demo $(ARGS)

test: $(CORE)/ready
	$(CORE)/bin/python -m pytest -n 2 --suite core -m "not slow and not long" $(ARGS)

# The tests that need PyTorch, Flax, Equinox or a simulator. Neither other target runs any of them.
test-peers: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 --suite peers $(ARGS)

# The tests that train models on public data, start processes, or compile many programs.
test-slow: $(CORE)/ready
	$(CORE)/bin/python -m pytest -n 2 --suite core -m "slow or long" $(ARGS)

# Compiles for an H100, and needs no GPU. Its jax needs Python 3.12: make test-h100 PYTHON=python3.12
test-h100 launches: export JAX_PLATFORMS := cpu

test-h100: $(H100)/ready
	$(H100)/bin/python -m pytest -n 2 --h100 tests/h100 tests/recurrence/test_pallas.py -k "not tpu" $(ARGS)

launches: $(H100)/ready
	$(H100)/bin/python benchmarks/launches.py

lint: $(LINT)/ready
	$(LINT)/bin/ruff check .
	$(LINT)/bin/ruff format --check .
	$(LINT)/bin/mypy

# Builds build/site. A broken link, or a public name without a docstring, fails the build.
docs: $(DOCS)/ready
	$(DOCS)/bin/mkdocs build $(ARGS)

notebooks: $(DEV)/ready
	ls -r notebooks/*.ipynb | PATH="$(CURDIR)/$(DEV)/bin:$$PATH" xargs -n 1 -P 2 jupyter execute --timeout=600

bench: $(DEV)/ready
	set -e; for name in $(BENCHMARKS); do $(DEV)/bin/python benchmarks/$$name.py; done

# JAX_PLATFORMS makes a missing GPU an error. The tests of sharding use CPU devices beside it.
test-gpu check-gpu bench-gpu: export JAX_PLATFORMS := cuda,cpu
test-gpu check-gpu bench-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false

test-gpu: $(GPU)/ready
	$(GPU)/bin/python -m pytest -n 2 -m "not slow" $(ARGS)

check-gpu: $(GPU)/ready
	$(GPU)/bin/python benchmarks/gpu.py $(ARGS)

bench-gpu: $(GPU)/ready
	set -e; for name in $(BENCHMARKS); do $(GPU)/bin/python benchmarks/$$name.py; done

clean:
	rm -rf .venv .venv-* build dist gradkit-demo

$(DEMO)/ready: EXTRAS := plot
$(CORE)/ready: EXTRAS := checkpoint,plot,test
$(LINT)/ready: EXTRAS := checkpoint,lint,plot
$(DOCS)/ready: EXTRAS := docs
$(DEV)/ready: EXTRAS := dev
$(GPU)/ready: EXTRAS := dev
$(GPU)/ready: ALSO := "jax[cuda13]"
$(H100)/ready: EXTRAS := test
$(H100)/ready: ALSO := "jax[cuda13]==0.11.2"
# uv is several times quicker than pip, but only pip's settings can point to a CPU build of PyTorch.
$(DEV)/ready $(GPU)/ready: WITH_PIP := torch==2.13.0
$(DEMO)/ready $(CORE)/ready $(LINT)/ready $(DOCS)/ready $(DEV)/ready $(GPU)/ready $(H100)/ready: pyproject.toml CMakeLists.txt $(wildcard native/*)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet uv $(WITH_PIP)
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --reinstall-package gradkit \
		--editable ".[$(EXTRAS)]" $(ALSO)
	touch $@
