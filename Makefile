# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/with-core
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m examples.demo

test: .venv/with-test
	$(BIN)/python -m pytest

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/with-benchmark
	$(BIN)/python -m benchmarks

# The pip that comes with Python 3.11 takes minutes to find a boto3 that suits s3fs.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/with-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
