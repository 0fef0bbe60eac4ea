PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo install test quick lint pins

demo: .venv/.runtime
	$(BIN)/espalier demo

install: .venv/.development

# Many processes import the same files, so bytecode is kept. tests/conftest.py orders the files.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadfile --no-loadscope-reorder

# More processes than two cores, since many tests wait for a lease, a failover or a browser.
test: install
	scripts/test-tools
	$(PYTEST) --numprocesses 3

# A cross-section of every layer, in under a minute once the kernels are compiled. The longest lead.
QUICK := api/test_recommend.py inventory/test_changes.py search/test_kernels.py::TestCpuKernel \
	catalog/test_changes.py catalog/test_filters.py catalog/test_masks.py \
	files/test_events.py files/test_formats.py files/test_items.py training/test_events.py \
	index engine/test_requests.py inventory/test_formats.py serving/test_batcher.py \
	api/test_proto.py api/test_compatibility.py

quick: install
	scripts/test-tools
	$(PYTEST) --numprocesses 2 $(addprefix tests/,$(QUICK))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed. torch is pinned without its build tag, so that pip picks the machine's build.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' || { \
		echo "Espalier needs Python 3.11 to 3.14, and $(PYTHON) is not one of them." >&2; \
		echo "Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.13" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.runtime
