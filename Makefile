SHELL := bash
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-lowest gpu lint publish install

train: .venv/requirements.done
	$(BIN)/python ppo_gnn_domain.py --seed 3

test: .venv/requirements-dev.done
	$(BIN)/python -m pytest -n 2

# The tests again, with the lowest versions that pyproject.toml allows.
test-lowest: .venv/requirements-dev.done
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct -r pyproject.toml
	$(BIN)/uv pip install --python .venv-lowest build minatar pip pytest pytest-xdist setuptools \
		stable-baselines3 submitit wandb $$(grep ^ruff requirements-dev.txt) \
		-c <($(BIN)/uv pip freeze --python .venv-lowest)
	.venv-lowest/bin/python -m pytest -n 2 $(TESTS)

gpu: .venv/requirements-dev.done
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: torch finds no GPU')"
	$(BIN)/python -m pytest tests/scripts/test_gpu.py
	$(BIN)/python dev/speed.py --device cuda --steps 20000

lint: .venv/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python dev/sync.py --check
	$(BIN)/python dev/examples.py --check
	$(BIN)/python dev/tokens.py

publish: .venv/requirements-dev.done
	$(BIN)/python dev/publish.py
	$(BIN)/python -m pytest -m publishing

install: .venv/requirements.done

# The check comes first, and a half-made .venv goes, so that no later command takes it for whole.
$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'error: Python 3.11 or newer is needed, as in: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv || { rm -f $(BIN)/python; exit 1; }

.PRECIOUS: .venv/%.done
.venv/%.done: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	touch $@
