PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BENCHMARK ?= speed
MARKS ?= not slow
BIN := $(VENV)/bin
SOURCE := app core actors replay learner runtime
# A strict editable install is a tree of links, which mypy can follow. A new source file needs a new link.
EDITABLE := --config-settings-package callboard:editable_mode=strict --editable
# In the environment that holds the target. Box2D is built from source, by the swig that is installed there.
INSTALL = PATH="$(abspath $(@D))/bin:$$PATH" $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python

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

benchmark: $(VENV)-peers/.installed $(VENV)-older/.installed
	OLDER_PYTHON=$(abspath $(VENV))-older/bin/python $(VENV)-peers/bin/python benchmarks/$(BENCHMARK).py $(ARGUMENTS)

%/bin/uv:
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet uv swig

.PRECIOUS: %/bin/uv

$(VENV)-older/.installed: PYTHON = python3.11
$(VENV)-older/.installed: benchmarks/requirements-older.txt | $(VENV)-older/bin/uv
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --reinstall-package callboard $(EDITABLE) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(SOURCE) | $(BIN)/uv
	$(INSTALL) --constraint constraints.txt --reinstall-package callboard $(EDITABLE) '.[all,dev]'
	touch $@

$(VENV)-peers/.installed: pyproject.toml benchmarks/requirements.txt $(SOURCE) | $(VENV)-peers/bin/uv
	$(INSTALL) --requirement benchmarks/requirements.txt --reinstall-package callboard $(EDITABLE) .
	touch $@
