"""Compare a job's first step, in its layout, with plain `transformers`."""

import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from megalign.data.sample import Group
from megalign.engine.settings import Moe
from megalign.platform import ranks
from megalign.platform.launch import run_on_ranks
from megalign.training.job import Job
from megalign.training.plain import write_expected


@dataclass(frozen=True)
class Tolerance:
    logprobs: float
    """Absolute, for the worst token."""
    loss: float
    """Relative."""
    norm: float
    """Relative, for the norm of the whole gradient."""
    gradient: float
    """For each parameter, the L2 norm of the difference over that of the expected gradient."""


# Above the rounding of a deep, trained model, which plain `transformers` shows too: see docs/verify.md.
TOLERANCES = {
    "fp32": Tolerance(logprobs=1e-3, loss=1e-4, norm=1e-4, gradient=1e-3),
    "bf16": Tolerance(logprobs=1.0, loss=2e-2, norm=5e-2, gradient=0.3),
}
TOLERANCES["fp8"] = TOLERANCES["bf16"]

NEGLIGIBLE = 1e-3
"""Of the median gradient's norm: a smaller one is measured against this instead of itself.

An expert that gets only tokens whose terms cancel has a gradient of 0 here, and of rounding noise in `transformers`.
"""


@dataclass(frozen=True)
class Check:
    name: str
    difference: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit


@dataclass(frozen=True)
class Verdict:
    step: list[Check]
    gradients: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.step + self.gradients)


def comparable(job: Job) -> Job:
    """Without what depends on the layout by design, and with adapters whose every gradient can be seen."""
    lora = job.run.lora.model_copy(update={"dropout": 0.0})
    run = job.run.model_copy(update={"moe": Moe(), "lora": lora})
    return replace(job, run=run, blueprint=replace(job.blueprint, lora=lora, random_b=True))


def verify(job: Job, groups: Sequence[Group]) -> Verdict:
    job = comparable(job)
    with tempfile.TemporaryDirectory(prefix="megalign-") as folder:
        expected = Path(folder, "expected.safetensors")
        # First, while this process has not imported Megatron and nothing in it is patched.
        if ranks.rank() == 0:
            write_expected(job, groups, expected)
        return run_on_ranks(job.ranks, compare, job, groups, expected)


def compare(job: Job, groups: Sequence[Group], expected: Path) -> Verdict:
    """Run the step on this rank. Only rank 0 reads the file of `write_expected`."""
    tolerance, leads = TOLERANCES[job.run.precision], ranks.rank() == 0

    def read(name: str) -> Tensor:
        with safe_open(expected, "pt") as file:
            return file.get_tensor(name).double()

    engine = job.engine()
    recipe = job.recipe(engine)
    logprobs = torch.cat([out.logprobs for out in engine.forward(groups)])
    loss = engine.forward_backward(recipe.prepare(groups), recipe.loss)["loss"]
    differences, norms = dict.fromkeys(job.blueprint.trained, math.inf), {}
    for name, gradient in engine.hf_gradients():
        if leads:
            wanted = read(name)
            norms[name] = float(wanted.norm())
            differences[name] = float((gradient.cpu() - wanted).norm())
    norm = engine.step(lr=0.0)
    step = []
    if leads:
        wanted_loss, wanted_norm = float(read("loss")), math.hypot(*norms.values())
        step = [
            Check("log-probs", float((logprobs - read("logprobs")).abs().max()), tolerance.logprobs),
            Check("loss", _relative(loss - wanted_loss, wanted_loss), tolerance.loss),
            Check("gradient norm", _relative(norm - wanted_norm, wanted_norm), tolerance.norm),
        ]
    floor = NEGLIGIBLE * statistics.median([size for size in norms.values() if size] or [0])
    gradients = [
        Check(name, _relative(difference, max(norms.get(name, 0), floor)), tolerance.gradient)
        for name, difference in differences.items()
    ]
    return ranks.gather(Verdict(step, gradients))[0]


def _relative(difference: float, size: float) -> float:
    if not size:
        return math.inf if difference else 0.0
    return abs(difference / size)
