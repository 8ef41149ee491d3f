"""Measure the CPU time that one rank's host spends on a step of a large job, and how much of it the GPU waits for.

Rank 0 runs the real training loop on a memory-mapped token store, with the microbatches and the attention metadata of
an 8B model on GPUs. The other ranks are PyTorch's fake process group, and the model's layers are left out.
"""

import argparse
import gc
import math
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import batched, count
from pathlib import Path

import numpy as np

from megalign import Sample
from megalign.platform.memory import reduce_gc_frequency, use_huge_pages

WEIGHTS_8B, ATTENTION_8B, GPU_FLOPS = 7.5e9, 32 * 256 * 32 / 7e9, 400e12
NETWORK_BYTES_A_SECOND, PCIE_BYTES_A_SECOND = 25e9, 10e9
COLLECTIVES_SECONDS = 0.02
"""An allowance for the latency of a step's small collectives, of which there are at most six."""
VOCABULARY, ANSWERS_PER_PROMPT = 257, 8


@dataclass(frozen=True)
class Size:
    ranks: int
    rows: int = 32
    """The rows for each rank."""
    tokens: int = 4000
    """The mean number of tokens that are computed for a row. They vary by a quarter either way."""
    microbatch_tokens: int = 16384
    steps: int = 3
    """The steps that are measured for each line of the table, after one that warms up."""


@dataclass(frozen=True)
class StepTime:
    """The seconds of one step. All but `device` and `transfers` are measured CPU time."""

    device: float
    main_thread: float
    """The main thread's work while no kernel is queued, and the other threads' garbage collections, which stop it."""
    transfers: float
    between_launches: float
    other_threads: float

    @property
    def exposed(self) -> float:
        """The time that the device waits. The other threads share the GIL, so they have one step between them."""
        overrun = max(0, self.other_threads + self.between_launches - self.device)
        return self.main_thread + self.transfers + overrun


def random_groups(method: str, size: Size) -> Iterator[list[Sample]]:
    """Yield one step's groups. A pair shares half of its tokens, and a GRPO answer is one row of the step."""
    random = np.random.default_rng(0)
    answers, prompt_fraction = {"sft": (1, 0.25), "dpo": (2, 0.5), "grpo": (ANSWERS_PER_PROMPT, 0.01)}[method]
    rows_per_group = answers if method == "grpo" else 1
    for _ in range(size.ranks * size.rows // rows_per_group):
        total = rows_per_group * size.tokens * random.uniform(0.75, 1.25)
        prompt = random.integers(2, VOCABULARY, int(total * prompt_fraction), np.int32)
        length = int((total - len(prompt)) / answers)
        mask = np.arange(len(prompt) + length) >= len(prompt)
        yield [
            Sample(np.append(prompt, random.integers(2, VOCABULARY, length, np.int32)), mask) for _ in range(answers)
        ]


def write_dataset(folder: Path, groups: Iterator[list[Sample]]):
    from megalign.data.dataset import Dataset
    from megalign.data.groups import EncodedRow
    from megalign.data.location import RowLocation
    from megalign.data.store import TokenStore, pack_rows, write_store

    folder.mkdir()
    rows = ((RowLocation("random", number), EncodedRow("tokens", [group])) for number, group in enumerate(groups, 1))
    write_store(folder, map(pack_rows, batched(rows, 256)))
    store = TokenStore(folder)
    return Dataset("random", [store], [np.arange(len(store))])


class Stopwatch:
    """Splits the process's CPU time into the parts of a `StepTime`."""

    def __init__(self) -> None:
        self.seconds, self.tokens = Counter(), Counter()
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, _: dict) -> None:
        if threading.current_thread() is not threading.main_thread():
            self.seconds["collections"] += time.thread_time() * (1 if phase == "stop" else -1)

    def schedule(self, forward_step_func, data_iterator, model, num_microbatches, forward_only, **_) -> None:
        """Stand in for Megatron's schedule. The device waits for the first microbatch, but not for the later ones."""
        import torch

        from megatron.core.utils import unwrap_model

        chunk = unwrap_model(model[0])
        weight = chunk.shared_embedding_or_output_weight()

        def head_only(input_ids, output_processor, **_):
            self.tokens["forward" if forward_only else "training"] += input_ids.numel()
            hidden = torch.zeros(input_ids.numel(), 1, chunk.config.hidden_size)
            with self._between_launches():
                return output_processor(
                    hidden_states=hidden, output_layer=chunk.output_layer, output_weight=weight, config=chunk.config
                )

        def run_microbatch() -> None:
            outputs, loss = forward_step_func(data_iterator[0], head_only)
            with self._between_launches():
                loss(outputs)

        with torch.no_grad():
            run_microbatch()
            with self._between_launches():
                for _ in range(num_microbatches - 1):
                    run_microbatch()

    @contextmanager
    def _between_launches(self) -> Iterator[None]:
        # This sets the total, so that a nested block does not count twice.
        before, started = self.seconds["between launches"], time.thread_time()
        yield
        self.seconds["between launches"] = before + time.thread_time() - started

    def measure(self, step, wait_for_threads, scored_tokens: int = 0) -> StepTime:
        """Time `step`. `scored_tokens` is the number of reference log-probs that every rank receives."""
        self.seconds.clear()
        self.tokens.clear()
        thread_start, process_start = time.thread_time(), time.process_time()
        step()
        main = time.thread_time() - thread_start
        wait_for_threads()
        others = time.process_time() - process_start - main
        # A ring all-reduce sends the array twice. A broadcast sends it once, but rank 0 must first copy it to its GPU.
        network_passes, pcie_passes = (2, 1) if self.tokens["forward"] else (1, 2)
        seconds_a_byte = network_passes / NETWORK_BYTES_A_SECOND + pcie_passes / PCIE_BYTES_A_SECOND
        return StepTime(
            device=(6 * self.tokens["training"] + 2 * self.tokens["forward"]) * WEIGHTS_8B / GPU_FLOPS,
            main_thread=main - self.seconds["between launches"] + self.seconds["collections"],
            transfers=COLLECTIVES_SECONDS + 4 * scored_tokens * seconds_a_byte,
            between_launches=self.seconds["between launches"],
            other_threads=others,
        )


def pretend_to_be_rank_0(ranks: int, stopwatch: Stopwatch) -> None:
    """Make this process rank 0 of a job on GPUs, as far as the host's work goes."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megalign.bridge.model_spec import ModelSpec
    from megalign.engine import schedule
    from megalign.hf.architecture import Architecture
    from megalign.modeling.attention.selection import AttentionChoice

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.all_gather_object = lambda found, value, group=None: found.__setitem__(slice(None), [value] * len(found))
    new_group = dist.new_group
    dist.new_group = lambda *arguments, backend=None, **options: new_group(*arguments, **options)
    ModelSpec.attention = AttentionChoice("flex", "flash")
    Architecture.attention_cost = lambda _: ATTENTION_8B
    schedule.get_forward_backward_func = lambda: stopwatch.schedule


def build_loop(method: str, size: Size, folder: Path, stack: ExitStack):
    """Build a run's loop as `megalign sft` does, but on random tokens. Each of its epochs is one step."""
    from megalign.config.loading import load_run
    from megalign.monitoring.console import ProgressDisplay
    from megalign.training.context import TrainingContext
    from megalign.training.data import RunData
    from megalign.training.job import Job
    from megalign.training.rank import _build_loop
    from megalign.training.run_folder import RunFolder
    from tests.models import save_tiny, sums, write_rows

    model = save_tiny(folder / "model", "llama", num_hidden_layers=1)
    rows = write_rows(folder / "rows.jsonl", sums(2, pairs=method == "dpo"))
    settings = [f"model={model}", f"data.train={rows}", f"data.cache={folder / 'cache'}", f"output={folder / 'run'}"]
    settings += [f"train.batch_size={size.ranks * size.rows}", "train.steps=100", "checkpoint.every=100"]
    settings += [f"train.microbatch_tokens={size.microbatch_tokens}", "watch.peak_tflops=400"]
    job = Job.prepare(load_run(method, settings), count=size.ranks)
    job = replace(job, data=RunData({"train": write_dataset(folder / "tokens", random_groups(method, size))}, {}))
    run_folder = RunFolder(job.run)
    stack.enter_context(run_folder.locked())
    display = stack.enter_context(ProgressDisplay(job.steps, quiet=True))
    return _build_loop(TrainingContext(job, run_folder, display, None), stack)


def measure_offline(method: str, size: Size, loop, stopwatch: Stopwatch) -> dict[str, list[StepTime]]:
    (phase,), recipe = loop.job.phases, loop.state.recipe

    def step() -> None:
        loop.context.check_stop_before_work()
        loop._step(phase, loop.progress.step + 1)
        loop._evaluate_and_save(phase)

    def wait_for_threads() -> None:
        loop.batches.next_batch.result()
        recipe.state()

    def measure(steps: int, scored_tokens: int = 0) -> list[StepTime]:
        return [stopwatch.measure(step, wait_for_threads, scored_tokens) for _ in range(steps)]

    if method == "sft":
        return {"SFT": measure(1 + size.steps)[1:]}
    scored_tokens, digest = int(np.count_nonzero(phase.data.stores[0].columns["mask"])), Sample.digest
    # Every step has the same rows. While no two digests are equal, they are new to the cache.
    numbers = count()
    Sample.digest = lambda sample: digest(sample) + next(numbers).to_bytes(4)
    first_epoch = measure(size.steps, scored_tokens)[1:]
    # A step's digests are taken one step ahead.
    Sample.digest = digest
    first_epoch += measure(1, scored_tokens)
    # One step fills the cache, and the next was prefetched before that.
    return {"DPO, first epoch": first_epoch, "DPO, later epochs": measure(2 + size.steps, scored_tokens)[2:]}


def measure_online(size: Size, loop, stopwatch: Stopwatch) -> dict[str, list[StepTime]]:
    """Time GRPO's `prepare` and one update, without a KL term, on answers that are already on every rank."""
    from megalign.recipes.grpo import Grpo, GrpoSettings
    from megalign.recipes.recipe import StepInfo

    recipe = Grpo.create(GrpoSettings(kl=0), replace(loop.state.recipe.resources, max_logprob_gap=math.inf))
    groups = [
        [
            sample.with_values(reward=number % 2, cut_off=0, sampler_logprobs=np.full(sample.scored, -5, np.float32))
            for number, sample in enumerate(group)
        ]
        for group in random_groups("grpo", size)
    ]

    def update() -> None:
        recipe.update(recipe.prepare(groups), StepInfo(1, 1e-6))

    return {"GRPO, the update": [stopwatch.measure(update, lambda: None) for _ in range(1 + size.steps)][1:]}


def _simulate(method: str, size: Size) -> dict[str, list[StepTime]]:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    use_huge_pages()
    reduce_gc_frequency()
    import torch

    torch.set_num_threads(1)
    pretend_to_be_rank_0(size.ranks, stopwatch := Stopwatch())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if method == "grpo":
            return measure_online(size, build_loop("sft", replace(size, rows=1), Path(folder), stack), stopwatch)
        return measure_offline(method, size, build_loop(method, size, Path(folder), stack), stopwatch)


def simulate(method: str, size: Size) -> dict[str, list[StepTime]]:
    """Return the steps of each line of the table. They run in a process of their own, which has one world size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_simulate, method, size).result()


def table_line(name: str, ranks: int, steps: list[StepTime]) -> str:
    def mean(part: str) -> float:
        return statistics.mean(getattr(step, part) for step in steps)

    shares = [step.exposed / step.device for step in steps]
    exposed = f"**{mean('exposed') / mean('device'):.1%}** ({100 * min(shares):.1f}-{100 * max(shares):.1f})"
    parts = " | ".join(
        f"{mean(part):.2f}" for part in ("between_launches", "other_threads", "main_thread", "transfers")
    )
    return f"| {name} | {ranks:,} | {mean('device'):.1f} | {parts} | {exposed} |"


if __name__ == "__main__":
    methods = ["sft", "dpo", "grpo"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--ranks", nargs="+", type=int, default=[64, 1024])
    parser.add_argument("--steps", type=int, default=Size.steps, help="the steps to measure, from 2 to 40")
    arguments = parser.parse_args()
    print("| | ranks | step | between launches | other threads | main thread | transfers | exposed |")
    print("|---" * 8 + "|")
    for method in arguments.methods:
        for ranks in arguments.ranks:
            for name, steps in simulate(method, Size(ranks, steps=arguments.steps)).items():
                print(table_line(name, ranks, steps), flush=True)
