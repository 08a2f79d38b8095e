# Each target sets up what it needs in .venv.
PYTHON ?= python3
NEW_PYTHON ?= >=3.13
BIN := .venv/bin
NATIVE := $(wildcard xprof_frames/formats/native/*)
FUZZ_SECONDS ?= 600
FUZZ_FLAGS = build/corpus/$* -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=build/

.PHONY: demo test lint test-slow test-sanitized test-oldest test-newest benchmark docs notebooks protos fuzz
.SECONDARY:

demo: .venv/has-base
	$(BIN)/xprof-frames summary --example

test: .venv/has-test
	$(BIN)/python -m pytest -q -n auto

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Sweeps over all profiles, services, the browser, notebooks and installs. Needs Chromium on the PATH.
test-slow: .venv/has-dev
	$(BIN)/python -m pytest -q -n auto -m slow

# The scanner's tests on a copy of the package that is built with the sanitizers. Needs GCC.
test-sanitized: .venv/has-dev
	rm -rf build/sanitized
	XPROF_FRAMES_SANITIZE=1 $(BIN)/python setup.py -q build --force --build-base build/sanitized --build-lib build/sanitized/lib
	cp -r conftest.py pyproject.toml tests tools build/sanitized/lib
	cd build/sanitized/lib && nm -D xprof_frames/formats/_native*.so | grep -q __asan_ && \
	  LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
	  $(CURDIR)/$(BIN)/python -m pytest -q -n auto -m "" tests/formats/test_scanner.py tests/formats/test_riegeli.py -k "not xprof_shows"

# The JAX that goes with these versions records no ops on a CPU, so its live captures are left out.
test-oldest: .venv/has-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install -q --python .venv-oldest -e ".[test]" $$($(BIN)/python -m tools.oldest_versions) perfetto==0.13.1
	.venv-oldest/bin/python -m pytest -q -n auto --ignore tests/test_jax.py --deselect xprof_frames/api.py::xprof_frames.api.capture

# What a fresh install gets today. A warning of a change to come is an error, if our code causes it.
test-newest: .venv/has-dev
	$(BIN)/uv venv -q --clear --python "$(NEW_PYTHON)" .venv-newest
	$(BIN)/uv pip install -q --upgrade --python .venv-newest -e ".[test]" "jax>=0.12"
	.venv-newest/bin/python -m pytest -q -n auto

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

docs: .venv/has-dev
	$(BIN)/python -m tools.generate_docs

notebooks: .venv/has-dev
	$(BIN)/python -m tools.run_notebooks

# An old protoc, since its output also loads in old protobuf runtimes. Needs Python 3.11 or 3.12.
protos:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 "setuptools<80"
	.venv-protoc/bin/python -m grpc_tools.protoc -Ixprof_frames/proto=proto --python_out=. --pyi_out=. proto/*.proto

# Needs Clang and its sanitizer runtime.
fuzz: fuzz-scanner fuzz-riegeli fuzz-shapes fuzz-op_names fuzz-json_traces fuzz-archives fuzz-hlo_protos \
  fuzz-hlo_expressions fuzz-sql

fuzz-scanner: fuzz-%: build/corpus
	clang -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all fuzz/scanner.c xprof_frames/formats/native/scan.c -o build/fuzz-scanner
	build/fuzz-scanner $(FUZZ_FLAGS) -max_len=20000

fuzz-%: build/corpus
	$(BIN)/python -m fuzz.parsers $* $(FUZZ_FLAGS)

build/corpus: .venv/has-dev fuzz/seeds.py
	$(BIN)/pip install -q atheris
	$(BIN)/python -m fuzz.seeds $@
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q -e ".$(if $(filter-out base,$*),[$*])"
	touch $@
