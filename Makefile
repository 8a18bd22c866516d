PYTHON ?= python3
BIN := .venv/bin
# tinygrad's CPU device needs clang. The ziglang wheel has one, but takes 400 MB.
EXTRAS := dev$(if $(shell command -v clang),,,zig)
# More workers than this would only queue for a GPU.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 6

.PHONY: setup demo test test-long lint lock

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

demo: setup
	$(BIN)/modeld demo

test: setup
	$(PYTEST)

test-long: setup
	$(PYTEST) --long -m 'not paced'
	$(BIN)/pytest --long -m paced

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. Run it after changing the dependencies in pyproject.toml.
lock:
	uv pip compile pyproject.toml --extra dev --extra zig --python-version 3.11 --no-header --no-annotate --quiet -o constraints.txt
