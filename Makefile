PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint install

train: .venv/requirements.done
	$(BIN)/python ppo_gnn_domain.py --seed 3

test: .venv/requirements-dev.done
	$(BIN)/python -m pytest -n 2

lint: .venv/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tools/sync.py --check

install: .venv/requirements.done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/%.done
.venv/%.done: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	touch $@
