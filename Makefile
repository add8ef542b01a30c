# Each target sets up the environment that it needs, in .venv. Only Python 3.11 or later is required.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST = $(BIN)/uv pip install -q --python .venv-lowest/bin/python --resolution lowest-direct

.PHONY: demo test test-all test-lowest lint soak breaks bench clean

demo: $(VENV)/.base
	@$(BIN)/python -m examples.travel_booking $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto $(ARGS)

# Also the frameworks, and the tests that start real servers. CONTRIBUTING.md lists the programs that they need.
test-all: $(VENV)/.dev
	AMENDS_TEST_SERVERS=1 $(BIN)/python -m pytest -q -n auto $(ARGS)

# The frameworks need newer versions than we do, so they come second.
test-lowest: $(VENV)/.dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-lowest
	$(LOWEST) -e '.[test,postgres,console,otel]' 'opentelemetry-sdk>=1.30'
	.venv-lowest/bin/python -m pytest -q -n auto $(ARGS)
	$(LOWEST) -e '.[langchain,openai-agents,pydantic-ai,mcp,temporal]'
	.venv-lowest/bin/python -m pytest -q -n auto tests/integrations $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m simulation.soak $(ARGS)

breaks: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m simulation.breaks $(ARGS)

# The peers get an environment of their own.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .venv-bench .venv-lowest

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	@touch $@

$(VENV)/.dev: pyproject.toml examples/real_services/requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]' -r examples/real_services/requirements.txt
	@touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install -q -e '.[langchain,openai-agents,pydantic-ai,postgres,temporal,console]' -r benchmarks/requirements.txt
	@touch $@
