# Each target makes the virtual environment that it needs, and renews it when the build changes.
PYTHON ?= python3
ARGS ?=

DEMO := .venv-demo
DEV := .venv
GPU := .venv-gpu
BENCHMARKS := scan cells truncation rules products embedding host_calls diagnosis

.PHONY: demo test test-slow test-gpu lint notebooks bench bench-gpu clean

demo: $(DEMO)/ready
	$(DEMO)/bin/gradkit demo $(ARGS)

test: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 -m "not slow" $(ARGS)

# The tests that train models on public data, start processes, or try hundreds of cases.
test-slow: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 -m slow $(ARGS)

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

notebooks: $(DEV)/ready
	PATH="$(CURDIR)/$(DEV)/bin:$$PATH" jupyter execute --timeout=600 notebooks/*.ipynb

bench: $(DEV)/ready
	set -e; for name in $(BENCHMARKS); do $(DEV)/bin/python benchmarks/$$name.py; done

# JAX_PLATFORMS makes a missing GPU an error. The tests of sharding use CPU devices beside it.
test-gpu bench-gpu: export JAX_PLATFORMS := cuda,cpu
test-gpu bench-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false

test-gpu: $(GPU)/ready
	$(GPU)/bin/python -m pytest -n 2 -m "not slow" $(ARGS)

bench-gpu: $(GPU)/ready
	set -e; for name in $(BENCHMARKS); do $(GPU)/bin/python benchmarks/$$name.py; done

clean:
	rm -rf .venv .venv-* build dist gradkit-demo

$(DEMO)/ready: EXTRAS := plot
$(DEV)/ready: EXTRAS := dev
$(GPU)/ready: EXTRAS := dev
$(GPU)/ready: ALSO := "jax[cuda13]"
$(DEMO)/ready $(DEV)/ready $(GPU)/ready: pyproject.toml CMakeLists.txt $(wildcard native/*)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]" $(ALSO)
	touch $@
