PYTHON ?= python3
VENV ?= .venv
BENCHMARK ?= speed
MARKS ?= not slow
BIN := $(VENV)/bin
SOURCE := app core actors replay learner runtime
# A strict editable install is a tree of links, which mypy can follow. A new source file needs a new link.
EDITABLE := --quiet --config-settings editable_mode=strict --editable

# The tests start many processes. What they import is compiled once, at its first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs benchmark

demo: $(VENV)/.base
	$(BIN)/callboard train ppo --env CartPole-v1
	$(BIN)/callboard eval "$$(ls -dt runs/ppo-CartPole-v1-* | head -n 1)"

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(MARKS)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/generate.py

benchmark: $(VENV)-peers/.installed
	$(VENV)-peers/bin/python benchmarks/$(BENCHMARK).py $(ARGUMENTS)

$(BIN)/pip $(VENV)-peers/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/.base: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt $(EDITABLE) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --no-compile $(EDITABLE) '.[all,dev]'
	touch $@

$(VENV)-peers/.installed: pyproject.toml benchmarks/requirements.txt $(SOURCE) | $(VENV)-peers/bin/pip
	$(VENV)-peers/bin/pip install --quiet --requirement benchmarks/requirements.txt
	$(VENV)-peers/bin/pip install $(EDITABLE) .
	touch $@
