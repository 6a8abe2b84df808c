PYTHON ?= python3
BIN := .venv/bin
SKIP := $(if $(SLOW),,--skip-slow)
DRAWS ?= 1

.PHONY: install demo test lint docs benchmark

install: .venv/installed

demo: .venv/installed-demo
	$(BIN)/canary demo

# Many tests wait, so there are more workers than cores. Two variables make a process start sooner.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 PYTHONHASHSEED=$(DRAWS) \
		$(BIN)/pytest -n 4 --dist worksteal --draws $(DRAWS) $(SKIP)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m canary.report.explanation findings > docs/findings.md
	$(BIN)/python -m canary.report.explanation glossary > docs/glossary.md

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/load.py

# The demo needs none of these, and they take most of an install's time.
NOT_FOR_THE_DEMO := duckdb|pandas|sqlglot|tiktoken|tokenizers
DEPENDENCIES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")

.venv/installed-demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c '$(DEPENDENCIES)' | grep -Ev '^($(NOT_FOR_THE_DEMO))' > .venv/demo.txt
	$(BIN)/pip install --quiet --no-compile --requirement .venv/demo.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/installed: .venv/installed-demo
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
