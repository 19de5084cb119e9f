# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
KERNEL_SOURCES := setup.py $(wildcard xentops/*.pyx xentops/*.pxd xentops/kernels/*)

.PHONY: demo test lint peers asv-check clean

demo: .venv/built .venv/extra-demo
	$(BIN)/python examples/digits.py

test: .venv/built .venv/extra-test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint xentops/*.pyx xentops/*.pxd xentops/kernels/*.pxi
	$(BIN)/mypy

clean:
	rm -rf .venv build xentops/*.so xentops/_compiled/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install: only the kernels need building again after a change.
.venv/built: $(KERNEL_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Read from pyproject.toml, since asking pip for an extra would build the kernels again.
.venv/extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('$<', 'rb'))['project']; \
	print(*project['dependencies'], *project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
