PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv-test/bin
INPUTS := pyproject.toml constraints.txt
COMPILE = scripts/compile-bytecode $(@D)
# These tests run in virtual time or in none, so they can wait for the CPU.
UNHURRIED := tests/shards/control tests/placement tests/config tests/test_long_runs.py tests/test_module_strings.py \
	tests/vector/test_equality.py

.PHONY: smoke test-tools test test-ray test-unhurried test-trainers test-clusters test-hosts test-oldest lint example train bench constraints clean

smoke: .venv/.ready
	.venv/bin/python -m shardgym.smoke

test-tools:
	scripts/install-test-tools

test: lint test-tools
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not ray and not slurm" $(UNHURRIED:%=--ignore %)
	$(MAKE) --no-print-directory --jobs 2 test-ray test-unhurried
endif

# The two halves of that last step. Some tests run make themselves, and must not inherit its jobs.
test-ray:
	MAKEFLAGS= $(BIN)/python -m pytest -m "ray and not slurm" --ignore tests/cluster/embedded

test-unhurried:
	scripts/when-idle $(BIN)/python -m pytest --timeout 1200 -m "not ray and not slurm" $(UNHURRIED)

# Real TRL and verl. NeMo Gym needs a newer Python than verl allows, so its servers run from .venv-test.
test-trainers: .venv-trainers/.ready .venv-test/.ready
	.venv-trainers/bin/python -m pytest $(or $(ARGS),tests/trainers)

# Starting and ending whole clusters: the embedded Ray, and jobs on a private Slurm.
test-clusters: .venv-test/.ready test-tools
	$(BIN)/python -m pytest -m ray tests/cluster/embedded
	$(BIN)/python -m pytest -m slurm

# Three Ray hosts made of namespaces, with pytest on the head.
test-hosts: .venv-test/.ready test-tools
	$(BIN)/python -m tests.hosts.rig python -m pytest $(or $(ARGS),tests/hosts)

# The oldest Python and Ray that pyproject.toml admits.
test-oldest: .venv-oldest/.ready .venv-test/.ready
	.venv-oldest/bin/python -m pytest tests/cluster/test_contract.py tests/cluster/ray \
		tests/backends/nemo_gym/from_older_python.py
	.venv-oldest/bin/python -m shardgym.smoke

lint: .venv-test/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

example: .venv-test/.ready
	$(BIN)/python examples/nemo_gym/run.py $(ARGS)

train: .venv-trainers/.ready .venv-test/.ready
	.venv-trainers/bin/python examples/trl/train.py --server-venv .venv-test $(ARGS)

bench: .venv-test/.ready
	$(BIN)/python -m benchmarks $(ARGS)

constraints: .venv-test/.ready .venv-oldest/.ready .venv-trainers/.ready
	$(UV) pip freeze --python .venv-trainers --exclude-editable | sed 's/+cpu$$//' >constraints-trainers.txt
	$(UV) pip freeze --python .venv-oldest --exclude-editable >constraints-oldest.txt
	$(UV) pip freeze --python $(BIN)/python --exclude-editable >constraints.txt

clean:
	rm -rf .venv .venv-test .venv-oldest .venv-trainers .tools

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet --constraint constraints.txt uv

.venv/.ready: $(INPUTS) | $(UV)
	$(UV) venv --quiet --clear --python .tools/uv/bin/python .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable .
	touch $@

.venv-oldest/.ready: pyproject.toml constraints-oldest.txt scripts/find-python | $(UV)
	python=$$(scripts/find-python $(UV) '>=3.11,<3.12') && $(UV) venv --quiet --clear --python "$$python" .venv-oldest
	$(UV) pip install --quiet --python .venv-oldest --constraint constraints-oldest.txt \
		--editable . hypothesis pytest pytest-timeout
	$(COMPILE)
	touch $@

# pip installs torch, as it honours a site's own source of CPU builds, and uv does not.
.venv-trainers/.ready: pyproject.toml constraints-trainers.txt scripts/find-python | $(UV)
	python=$$(scripts/find-python $(UV) '>=3.11,<3.12' --optimized) && \
		$(UV) venv --quiet --clear --python "$$python" .venv-trainers
	.tools/uv/bin/python -m pip --python .venv-trainers install --quiet --no-deps --no-compile \
		--constraint constraints-trainers.txt torch
	$(UV) pip install --quiet --python .venv-trainers --constraint constraints-trainers.txt \
		--editable '.[math,trl]' --group trainers
	$(COMPILE)
	touch $@

.venv-test/.ready: $(INPUTS) scripts/make-test-venv scripts/find-python | $(UV)
	scripts/make-test-venv $(UV)
	$(COMPILE)
	touch $@
