PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo serve test short-chaos stepped pytest check lint format docs chaos upgrade walk bench pins

## Run the examples on a throwaway server, show their results and exit.
demo: $(VENV)/.run
	@$(BIN)/python examples/demo.py

## Serve the examples until interrupted. Further flags go in ARGS.
serve: $(VENV)/.run
	$(BIN)/nexus serve --templates examples $(ARGS)

## Everything. The short chaos trial would upset tests that depend on time, so it comes first. While it waits for
## its faults to pass, the CPU goes to the linters and to the tests that set their own clock.
test: $(VENV)/.dev
	$(MAKE) --no-print-directory --jobs 3 short-chaos lint stepped
	$(MAKE) --no-print-directory pytest ARGS='-m "not stepped"'

short-chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos --runs 300 --pooled 4000

stepped: $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m stepped

## Installs, starts and stops the servers and clusters that the tests need. They mostly wait, so four run at once.
pytest: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

## The inner loop: the linters, and the tests that need nothing installed or started.
check: lint
	$(BIN)/pytest -q --numprocesses 3 --dist loadgroup -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

## Write docs/reference afresh from the code.
docs: $(VENV)/.dev
	$(BIN)/python -m tests.references

## 10,000 Jobs and 990,000 runs on runners, through two servers, three workers and two clusters, while all of them are being broken.
chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

## Replace the last release's processes one at a time, under load.
upgrade: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.upgrade $(ARGS)

## The random walk over the pipeline's stages, for 500 seeds.
walk: $(VENV)/.dev
	$(BIN)/python -m tests.walk.walk $(ARGS)

## All benchmarks, or those in ONLY, with any flags in ARGS.
bench: $(VENV)/.dev
	for name in $(or $(ONLY),pipeline runners functions growth rounds preemption reads placement sweeps tables schedules replay agent soak); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

## Move the pinned versions up to the newest.
pins: $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --upgrade --universal \
		--python-version 3.11 --extra dev pyproject.toml -o constraints.txt
	echo nexus-client-sdk==1.8.5 | $(BIN)/uv pip compile --quiet --no-header --no-annotate --upgrade \
		--python-version 3.11 - -o tests/sdk/requirements.txt
	echo nexus-client-sdk==1.2.14 | $(BIN)/uv pip compile --quiet --no-header --no-annotate --upgrade \
		--python-version 3.11 - -o tests/sdk/older-requirements.txt
	printf 'oidc-provider-mock==0.3.4\nauthlib==1.6.5' | $(BIN)/uv pip compile --quiet --no-header --no-annotate --upgrade \
		--python-version 3.11 - -o tests/teams/provider-requirements.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Nexus needs Python 3.11 or later: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.run
