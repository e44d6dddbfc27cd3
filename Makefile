PYTHON ?= python3
MODEL ?=
BIN := .venv/bin
C_SOURCES := $(wildcard qcompiler/*/native/*.[ch] runtime/native/*.[ch] runtime/*/native/*.[ch])

.PHONY: demo test test-full lint types

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(MODEL),"$(MODEL)")

test: lint types
	$(BIN)/pytest -n 2

test-full: .venv/installed
	$(BIN)/pytest -n 2 -m ""

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it checks a tree of links.
types: .venv/installed
	rm -rf build/typed && mkdir -p build/typed/qcompiler
	cd build/typed/qcompiler && ln -s ../../../qcompiler/* ../../../dialects ../../../passes ../../../runtime .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p qcompiler

# pip compiles no bytecode for an editable install, and Python may be set not to write any.
.venv/installed: pyproject.toml setup.py constraints.txt $(C_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q qcompiler dialects passes runtime
	touch $@
