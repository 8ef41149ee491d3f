BIN := .venv/bin

.PHONY: setup demo docs test test-slurm lint benchmark benchmark-grpo benchmark-rows benchmark-tara benchmark-workers families plans

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt scripts/setup.sh
	bash scripts/setup.sh
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

docs: setup
	$(BIN)/python -m scripts.settings_page

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.sh' '*.sbatch' .ci/run | xargs -0 -r $(BIN)/shellcheck

test: lint
	$(BIN)/python -m pytest -q

test-slurm: setup
	$(BIN)/python -m pytest -q tests/slurm

benchmark: setup
	$(BIN)/python benchmarks/dpo.py $(DATA)

benchmark-grpo: setup
	$(BIN)/python benchmarks/grpo.py $(DATA)

benchmark-rows: setup
	$(BIN)/python benchmarks/rows.py

benchmark-tara: setup
	$(BIN)/python benchmarks/tara.py $(DATA)

benchmark-workers: setup
	$(BIN)/python benchmarks/workers.py

families: setup
	$(BIN)/python -m benchmarks.families

plans: setup
	$(BIN)/python -m benchmarks.plans
