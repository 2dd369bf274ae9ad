PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-lowest lint

demo: $(VENV)/.installed
	$(BIN)/bier train --config=configs/demo.py --workdir=runs/demo

test: $(VENV)/.installed-test
	$(BIN)/pytest -n auto --maxprocesses=4 --dist=worksteal

# Between them these tests call every dependency, and save and restore on two hosts.
LOWEST_TESTS := tests/commands tests/runs/test_checkpoint.py tests/test_cluster.py \
	tests/test_stored_formats.py tests/data/test_decode.py tests/data/test_download.py \
	tests/data/test_tfds.py tests/server/test_interface.py

test-lowest:
	$(PYTHON) -m venv --clear $(VENV)-lowest
	$(VENV)-lowest/bin/python -m pip install --quiet uv
	$(VENV)-lowest/bin/uv pip install --quiet --python=$(VENV)-lowest/bin/python --resolution=lowest-direct \
		--editable '.[test,gcs]'
	$(VENV)-lowest/bin/pytest -n auto --maxprocesses=4 --dist=worksteal $(LOWEST_TESTS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed

.PRECIOUS: $(VENV)/.installed-%
