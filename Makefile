PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written for what gets imported: for all packages it would double the install's time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all pytest lint docs soak gpu-check gpu-bundle

demo: .venv/installed
	$(BIN)/medloom demo

# mypy keeps only one core busy, so pytest does not wait for it.
test: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest docs OPTIONS="-m 'not slow'"

test-all: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest docs OPTIONS=--all-plots

pytest: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(OPTIONS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" zensical build --clean --strict

soak: .venv/installed
	PYTHONPATH=benchmarks:tests:tests/parity $(BIN)/python -m soak $(SOAK)

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_check $(PARTS) \
		$(if $(DATA),--data "$(DATA)") $(if $(OUT),--out "$(OUT)") $(if $(DEVICE),--device $(DEVICE))

gpu-bundle: .venv/installed
	PYTHONPATH=src:benchmarks $(BIN)/python -m gpu_check.bundle $(if $(DATA),--data "$(DATA)")

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
