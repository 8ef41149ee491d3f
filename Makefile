BIN := .venv/bin
# The tests of one file share their launches of ranks, so a file stays on one worker.
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

.PHONY: setup demo docs test test-cuda test-full test-servers test-slurm lint benchmark benchmark-async benchmark-generation benchmark-episodes benchmark-gpu benchmark-growth benchmark-host benchmark-hybrid benchmark-images benchmark-judge benchmark-rows benchmark-tara benchmark-workers estimates families plans

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt scripts/setup.sh
	bash scripts/setup.sh
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

docs: setup
	$(BIN)/python -m scripts.settings_page
	$(BIN)/python -m scripts.figures

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.sh' '*.sbatch' .ci/run | xargs -0 -r $(BIN)/shellcheck

test: lint
	$(BIN)/python -m pytest -q $(PARALLEL) -m "not full"

# It uses the machine's GPUs, or else simulated ones.
test-cuda: setup
	$(BIN)/python -m pytest -q tests/cuda

test-full: lint
	$(BIN)/python -m pytest -q $(PARALLEL)

# MEGALIGN_TEST_SERVERS may name a folder in which ../shared/servers/install has put vLLM and SGLang.
test-servers: setup
	$(BIN)/python -m pytest -q -rsP tests/servers

test-slurm: setup
	$(BIN)/python -m pytest -q tests/slurm

benchmark: setup
	$(BIN)/python -m benchmarks.speed $(DATA)

benchmark-async: setup
	$(BIN)/python -m benchmarks.asynchronous

benchmark-episodes: setup
	$(BIN)/python -m benchmarks.episodes update --episodes 1
	$(BIN)/python -m benchmarks.episodes rollout

benchmark-generation: setup
	$(BIN)/python -m benchmarks.generation

benchmark-growth: setup
	$(BIN)/python -m benchmarks.growth

benchmark-host: setup
	$(BIN)/python -m benchmarks.host

# It runs in the environment at hand, such as an NGC container's: make benchmark-gpu BIN=/usr/bin
benchmark-gpu:
	CUDA_VISIBLE_DEVICES=0 $(BIN)/python -m pytest -q tests/cuda tests/engine tests/modeling tests/platform/test_kernels.py
	CUDA_VISIBLE_DEVICES=0 $(BIN)/python -m benchmarks.gpu

benchmark-judge: setup
	$(BIN)/python -m benchmarks.judge

benchmark-hybrid: setup
	$(BIN)/python -m benchmarks.hybrid

benchmark-images: setup
	$(BIN)/python -m benchmarks.images

benchmark-rows: setup
	$(BIN)/python benchmarks/rows.py

benchmark-tara: setup
	$(BIN)/python benchmarks/tara.py $(DATA)

benchmark-workers: setup
	$(BIN)/python benchmarks/workers.py

estimates: setup
	$(BIN)/python -m benchmarks.estimates roofline
	$(BIN)/python -m benchmarks.estimates memory

families: setup
	$(BIN)/python -m benchmarks.families

plans: setup
	$(BIN)/python -m benchmarks.plans
