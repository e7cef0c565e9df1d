PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, and each would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint

demo: .venv/.installed-llm
	$(BIN)/python examples/recording/demo.py out/demo

test: .venv/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: .venv/.installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "votesack needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
