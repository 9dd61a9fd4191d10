# Each target makes the virtual environment that it needs, and renews it when the build changes.
PYTHON ?= python3
ARGS ?=

DEMO := .venv-demo
DEV := .venv

.PHONY: demo test test-slow lint notebooks bench clean

demo: $(DEMO)/ready
	$(DEMO)/bin/gradkit demo $(ARGS)

test: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 -m "not slow" $(ARGS)

# The tests that train models on public data.
test-slow: $(DEV)/ready
	$(DEV)/bin/python -m pytest -n 2 -m slow $(ARGS)

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

notebooks: $(DEV)/ready
	PATH="$(CURDIR)/$(DEV)/bin:$$PATH" jupyter execute --timeout=600 notebooks/*.ipynb

bench: $(DEV)/ready
	set -e; for name in scan cells truncation rules products; do $(DEV)/bin/python benchmarks/$$name.py; done

clean:
	rm -rf .venv .venv-* build dist gradkit-demo

$(DEMO)/ready: EXTRAS := plot
$(DEV)/ready: EXTRAS := dev
$(DEMO)/ready $(DEV)/ready: pyproject.toml CMakeLists.txt $(wildcard native/*)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
