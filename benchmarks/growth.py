"""Measure how memory and time grow with the size of the work.

`memory` is a step's memory by its rows, their length and the vocabulary. `packing` is how full the microbatches are.
`epoch` is the memory and the checkpoint of one epoch of DPO, with some rows and with ten times as many.
"""

import argparse
import os
import tempfile
import threading
from pathlib import Path

import numpy as np

from benchmarks.host import ATTENTION_8B
from megalign import Loss, Sample
from megalign.config.loading import load_run
from megalign.config.run import RunConfig
from megalign.engine.packing import Packer
from megalign.platform.launch import start_ranks
from tests.models import save_tiny, write_rows
from tests.runs import said

SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 2**15}
BUDGET = 4096


def rows_of(lengths: np.ndarray, vocabulary: int) -> list[list[Sample]]:
    random = np.random.default_rng(0)
    return [[Sample(random.integers(2, vocabulary, length), np.arange(length) > 0)] for length in lengths]


def megabytes(key: str) -> float:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if key in line) / 1e3
    )


def step_memory(model: Path, rows: int, length: int) -> float:
    """Beyond what the engine holds between steps."""
    from megalign import Engine

    engine = Engine.from_pretrained(model, precision="fp32", microbatch_tokens=1024)
    for groups in (rows_of(np.array([8]), 257), rows_of(np.full(rows, length), 257)):
        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        engine.forward_backward(groups, lambda out, batch: Loss(batch.token_mean(-out.logprobs)))
        engine.step()
    return megabytes("VmHWM") - before


def memory() -> None:
    # Freed tensors then leave the process, so its peak is theirs.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "CUDA_VISIBLE_DEVICES": ""}
    print("| rows | tokens a row | vocabulary | a step's memory, MB |\n|---|---|---|---|")
    for rows, length, vocabulary in [
        (4, 1024, 257),
        (64, 1024, 257),
        (1, 5120, 257),
        (1, 10240, 257),
        (1, 5120, 150_000),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            model = save_tiny(Path(folder), "llama", vocab_size=vocabulary, **SIZES)
            print(
                f"| {rows} | {length:,} | {vocabulary:,} | {start_ranks(1, step_memory, model, rows, length)[0]:.0f} |"
            )


def lengths_of(rows: int, median: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(np.log(median), 0.7, rows).clip(30, BUDGET).astype(int)


def packing() -> None:
    random, found = np.random.default_rng(0), []
    for seed in range(60):
        ranks, median = random.choice([2, 8, 32]), random.choice([200, 500, 1000, 1500])
        lengths = lengths_of(int(random.uniform(20, 40) * ranks * BUDGET / median / 1.27), median, seed)
        partition = Packer(BUDGET, attention_cost=ATTENTION_8B, ranks=ranks).partition(rows_of(lengths, 10**5))
        shares = [lengths[np.concatenate(rank).astype(int)] for rank in partition]
        costs = [(share + ATTENTION_8B * share**2 / 2).sum() for share in shares]
        found += [(lengths.sum() / (BUDGET * ranks * len(partition[0])), max(costs) / min(costs) - 1)] * (
            len(partition[0]) >= 20
        )
    full, uneven = np.array(found).T
    print(f"\n{len(found)} steps of 20 or more microbatches a rank: {np.median(full):.1%} full in the median,", end=" ")
    print(f"{full.min():.1%} at worst, {(full < 0.95).sum()} under 95%; ranks within {uneven.max():.1%}")


def run_memory(run: RunConfig) -> float:
    """Train, and return the rank's peak memory without mapped files, in MB, from 20 samples a second."""
    peak, finished = 0.0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.05):
            peak = max(peak, megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    printed = said(run)
    finished.set()
    assert "error" not in printed, printed
    return peak


def epoch() -> None:
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "CUDA_VISIBLE_DEVICES": ""}
    random = np.random.default_rng(0)
    print("| pairs | peak memory, MB | checkpoint, bytes | reference cache, MB |\n|---|---|---|---|")
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model = save_tiny(folder / "model", "llama", num_hidden_layers=1)
            pairs = [
                {"prompt": f"Row {number}", "chosen": random.bytes(100).hex(), "rejected": random.bytes(100).hex()}
                for number in range(count)
            ]
            rows, output = write_rows(folder / "pairs.jsonl", pairs), folder / "run"
            settings = [f"model={model}", f"data.train={rows}", f"data.cache={folder / 'tokens'}", f"output={output}"]
            settings += ["precision=fp32", "train.epochs=1", "train.batch_size=50", "checkpoint.keep=1"]
            (peak,) = start_ranks(1, run_memory, load_run("dpo", settings))
            checkpoint = sum(path.stat().st_size for path in (output / "checkpoints").rglob("*") if path.is_file())
            cache = sum(path.stat().st_size for path in output.glob("*.sqlite")) / 1e6
            print(f"| {count:,} | {peak:.1f} | {checkpoint:,} | {cache:.1f} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, packing, epoch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="run only this measurement")
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()
