PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv-test/bin
INPUTS := pyproject.toml constraints.txt

.PHONY: smoke test lint example bench constraints clean

smoke: .venv/.ready
	.venv/bin/python -m shardgym.smoke

test: lint
	scripts/install-slurm
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest --numprocesses 2 -m "not ray and not slurm"
	$(BIN)/python -m pytest -m "ray or slurm"
endif

lint: .venv-test/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

example: .venv-test/.ready
	$(BIN)/python examples/nemo_gym/run.py $(ARGS)

bench: .venv-test/.ready
	$(BIN)/python -m benchmarks $(ARGS)

constraints: .venv-test/.ready
	$(UV) pip freeze --python $(BIN)/python --exclude-editable >constraints.txt

clean:
	rm -rf .venv .venv-test .tools

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet --constraint constraints.txt uv

.venv/.ready: $(INPUTS) | $(UV)
	$(UV) venv --quiet --clear --python .tools/uv/bin/python .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable .
	touch $@

.venv-test/.ready: $(INPUTS) scripts/make-test-venv | $(UV)
	scripts/make-test-venv $(UV)
	touch $@
