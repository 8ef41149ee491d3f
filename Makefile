BIN := .venv/bin

.PHONY: setup demo test lint benchmark families plans

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt scripts/setup.sh
	bash scripts/setup.sh
	touch $@

demo: setup
	$(BIN)/python recipes/demo.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A file's tests share launches of ranks, so a file stays on one worker.
test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

benchmark: setup
	$(BIN)/python benchmarks/dpo.py $(DATA)

families: setup
	$(BIN)/python -m benchmarks.families

plans: setup
	$(BIN)/python -m benchmarks.plans
