"""Estimates that need no GPU: the roofline MFU of SFT, and `plan`'s memory against a trace on the meta device."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from transformers import AutoConfig

from benchmarks.shapes import MODELS
from megalign import Sample

GIB, H100_FLOPS = 2**30, 989e12


@dataclass(frozen=True)
class Step:
    model: str
    method: str = "sft"
    gpus: int = 1
    layout: dict = field(default_factory=dict)
    rows: int = 16
    """For each replica."""
    length: int = 4096
    microbatch_tokens: int = 16384
    recompute: bool = False
    teacher: str | None = None
    last_stage: bool = False
    """Whether to trace the last rank instead of the first."""
    flash: str = "flash attention 2"


def _rows(step, count):
    random, vocabulary = np.random.default_rng(0), MODELS[step.model]["vocab_size"]

    def sample(prompt, length):
        tokens = np.concatenate([prompt, random.integers(2, vocabulary, length - len(prompt))])
        return Sample(tokens, np.arange(length) >= len(prompt))

    prompts = [random.integers(2, vocabulary, 96 if step.method != "dpo" else step.length // 2) for _ in range(count)]
    if step.method == "dpo":
        return [[sample(prompt, 3 * step.length // 4) for _ in range(2)] for prompt in prompts]
    return [[sample(prompt, step.length)] for prompt in prompts]


def _trace(step):
    from benchmarks import meta_gpu

    meta_gpu.install(step.gpus - 1 if step.last_stage else 0, step.gpus)
    from megalign import Engine, Loss, Moe, Optim, Parallel
    from megalign.bridge.model_spec import ModelSpec
    from megalign.bridge.settings import Kernels
    from megalign.engine.cost import CostEstimate
    from megalign.engine.loss import Teacher
    from megalign.engine.workload import Workload
    from megalign.hf.checkpoint import HfCheckpoint

    parallel, account = Parallel(**step.layout).for_world_size(step.gpus), meta_gpu.account

    def engine_of(name, **options):
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(**MODELS[name]).save_pretrained(folder)
            checkpoint = HfCheckpoint.open(folder)
        spec = ModelSpec(
            checkpoint,
            parallel,
            "bf16",
            step.recompute,
            kernels=Kernels(attention="flash" if parallel.cp == 1 else "flex"),
        )
        options |= {"microbatch_tokens": step.microbatch_tokens, "share_prefixes": True}
        return Engine(spec, checkpoint, optim=Optim(), moe=Moe(), **options), checkpoint.architecture

    (engine, model), groups = engine_of(step.model), _rows(step, step.rows * parallel.dp)
    other, teacher = engine_of(step.teacher, offload_when_idle=True) if step.teacher else (None, None)
    # Adam's state exists from the second step on.
    list(engine._optimizer.shards())
    account.seconds.clear()
    account.peak, account.flash = account.held, step.flash
    if step.method == "dpo":
        engine.forward(groups, weights="reference")
    outputs = {"teacher": Teacher(other, reverse=False)} if other else {}
    engine.forward_backward(groups, lambda out, batch: Loss(batch.token_mean(*vars(out).values())), **outputs)
    engine.step()

    work = Workload(
        model,
        None,
        2,
        step.method == "dpo",
        True,
        teachers=(Workload(teacher, None, 2, False, True),) if teacher else (),
    )
    count = step.rows * step.length // step.microbatch_tokens
    planned = CostEstimate(work, parallel, step.microbatch_tokens, count, step.recompute).memory[-step.last_stage].total
    mfu = engine.take_usage().flops / parallel.ranks_per_replica / account.seconds.total() / H100_FLOPS
    return {"peak": account.peak, "planned": planned, "mfu": mfu, "seconds": account.seconds}


def trace(step):
    """Run the step in a process of its own, since a process has one layout."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_trace, step).result()


LONG_ROWS = {"rows": 8, "length": 8192, "microbatch_tokens": 8192}
LAYOUTS = {
    "Llama 3.1 8B": {"gpus": 8, "layout": {"tp": 4}, **LONG_ROWS, "rows": 4},
    "Llama 3.1 70B": {"gpus": 64, "layout": {"tp": 4, "pp": 8}, **LONG_ROWS},
}
MEMORY_STEPS = [
    Step(model, method, teacher="Llama 3.1 70B" if method == "distill" else None, last_stage=last, **settings)
    for model, settings in LAYOUTS.items()
    for method in ("sft", "dpo", "distill")
    for last in ([False, True] if "pp" in settings["layout"] else [False])
]


def print_roofline():
    print("| model | attention | roofline MFU | where the time goes |\n|---|---|---|---|")
    for model in ("Qwen3-0.6B", "Qwen3-4B, 18 layers"):
        for flash in ("flash attention 2", "flash attention 3"):
            found = trace(Step(model, flash=flash))
            shares = (f"{kind} {each / found['seconds'].total():.0%}" for kind, each in found["seconds"].most_common(5))
            print(f"| {model} | {flash} | {found['mfu']:.1%} | {', '.join(shares)} |", flush=True)


def print_memory():
    print("| model | method | rank | traced peak, GiB | `plan`, GiB | error |\n|---|---|---|---|---|---|")
    for step in MEMORY_STEPS:
        found, rank = trace(step), f"{step.gpus - 1 if step.last_stage else 0} of {step.gpus}"
        sizes = (
            f"{found['peak'] / GIB:.1f} | {found['planned'] / GIB:.1f} | {found['planned'] / found['peak'] - 1:+.1%}"
        )
        print(f"| {step.model} | {step.method} | {rank} | {sizes} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["roofline", "memory"])
    {"roofline": print_roofline, "memory": print_memory}[parser.parse_args().table]()
