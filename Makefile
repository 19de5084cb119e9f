# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)
KERNEL_SOURCES := setup.py $(shell find xentops -name "*.pyx" -o -name "*.px[di]" -o -name "*.h" -o -name "*.cpp")
KERNEL_TESTS := accuracy aliasing hostile_values loss memory sampling softmax windows
PROFILE = quick

.PHONY: demo test stress sanitize arm lint peers asv clean

demo: .venv/built .venv/extra-demo
	$(BIN)/python examples/digits.py

test: .venv/built .venv/extra-test
	$(BIN)/python -m pytest $(ARGS)

stress: PROFILE = long
stress: .venv/built .venv/extra-test
	$(BIN)/python -m pytest -m stress $(ARGS)
	$(BIN)/python -m pytest -m hypothesis --hypothesis-profile=$(PROFILE) $(ARGS)

sanitize: copy-sanitize .venv/extra-test .venv/extra-build
	cd build/$@ && PYTHON=$(abspath $(BIN))/python $(CURDIR)/.ci/$@ \
		--hypothesis-profile=$(PROFILE) $(ARGS)

arm: copy-arm .venv/extra-build
	cd build/$@ && PYTHON=$(abspath $(BIN))/python $(CURDIR)/.ci/$@ \
		--hypothesis-profile=$(PROFILE) $(KERNEL_TESTS:%=tests/test_%.py) $(ARGS)

# Special builds work in a copy, so that their modules never end up in the checkout.
copy-%:
	mkdir -p build/$*/xentops
	cd build/$* && rm -rf tests docs examples && find xentops -name '*.py' -delete
	tar -c --exclude='*.so' --exclude=__pycache__ *.md *.py *.toml docs examples licenses tests \
		xentops | tar -x -C build/$*

lint: .venv/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(filter %.pyx %.pxd %.pxi,$(KERNEL_SOURCES))
	$(BIN)/mypy
	$(BIN)/mypy --cache-dir .mypy_cache/behind-stubs xentops/__init__.py xentops/special.py
	$(BIN)/lint-imports

peers: .venv/built .venv/extra-bench .venv/extra-peers
	$(BIN)/python -m asv_bench.peers.report $(ARGS)

asv: ARGS = run --quick --show-stderr --environment existing:$(abspath $(BIN))/python
asv: .venv/built .venv/extra-bench
	cd asv_bench && asv machine --yes > /dev/null && asv $(ARGS)

clean:
	rm -rf .venv build
	find xentops -name "*.so" -delete

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install: only the kernels need building again after a change.
.venv/built: $(KERNEL_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# An extra, or "build" for the build's own needs. Asking pip for one would build the kernels again.
.venv/extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -c "import tomllib; toml = tomllib.load(open('$<', 'rb')); project = toml['project']; \
	extras = project['optional-dependencies'] | {'build': toml['build-system']['requires']}; \
	print(*project['dependencies'], *extras['$*'], sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	touch $@
