PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

# The install skips bytecode, so without a cache every subprocess would compile torch's source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all lint

run: .venv/.installed
	$(BIN)/python algorithms/uarl_td3bc.py --config configs/hopper_friction.yaml

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev
	$(PYTEST)

# mypy cannot follow an editable install, so it is shown the checkout under the package's name.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	ln -sfn .. .venv/uarl
	cd .venv && bin/mypy --config-file ../pyproject.toml -p uarl.algorithms -p uarl.datasets -p uarl.scripts
	rm .venv/uarl

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements.txt
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q --no-compile -e '.[dev,minari,onnx,slurm]'
	touch $@
