PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := app core actors replay learner runtime
# A strict editable install is a tree of links, which mypy can follow. A new source file needs a new link.
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt --config-settings editable_mode=strict --editable

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/callboard train ppo --env CartPole-v1
	$(BIN)/callboard eval "$$(ls -dt runs/ppo-CartPole-v1-* | head -n 1)"

test: $(VENV)/.dev
	$(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/pip
	$(INSTALL) '.[all,dev]'
	touch $@
