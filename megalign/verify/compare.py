"""Compare a job's first step, in its layout, with plain `transformers`."""

import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor

from megalign.bridge.model_spec import ModelSpec
from megalign.config.run import RunConfig
from megalign.data.sample import Group, Sample
from megalign.engine.loss import LossFunction
from megalign.engine.settings import Moe
from megalign.generation.settings import Sampling
from megalign.hf.families import is_vision
from megalign.platform import ranks
from megalign.platform.launch import run_on_ranks
from megalign.recipes.requirements import POLICY
from megalign.training.build import build_engines, build_generator, build_recipe
from megalign.training.job import Job
from megalign.verify.fixed_rollout import MAX_TOKENS
from megalign.verify.reference import write_expected

if TYPE_CHECKING:
    from megalign.engine.engine import Engine


@dataclass(frozen=True)
class Tolerance:
    logprobs: float
    """The limit on the absolute difference of the worst token."""
    loss: float
    """The limit on the relative difference of the loss."""
    norm: float
    """The limit on the relative difference of the whole gradient's norm."""
    gradient: float
    """The limit on each parameter's `norm(gradient - expected) / norm(expected)`."""


# Above the rounding of a deep, trained model, which plain `transformers` shows too: see docs/verify.md.
TOLERANCES = {
    "fp32": Tolerance(logprobs=1e-3, loss=1e-4, norm=1e-4, gradient=1e-3),
    "bf16": Tolerance(logprobs=1.0, loss=2e-2, norm=5e-2, gradient=0.3),
}
TOLERANCES["fp8"] = TOLERANCES["bf16"]

NEGLIGIBLE_FRACTION = 1e-3
"""A gradient whose norm is under this fraction of the median norm is measured against that floor instead.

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
class VerifyReport:
    step: list[Check]
    gradients: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.step + self.gradients)


def without_workers(run: RunConfig) -> RunConfig:
    """Return the run with each model that it trains on a worker moved into its own ranks."""

    def without_url(settings: Any, path: list[str]) -> Any:
        update = {path[0]: without_url(getattr(settings, path[0]), path[1:])} if path else {"url": None}
        return settings.model_copy(update=update)

    for model in run.requirements.models.values():
        if model.connect:
            # The first part of a key is the method's section, which `RunConfig` holds as `recipe`.
            run = without_url(run, ["recipe", *model.section.split(".")[1:]])
    return run


def comparable(job: Job) -> Job:
    """Return the job without LoRA's dropout and the auxiliary loss, which depend on the layout by design.

    LoRA's B matrices start random instead of zero, so that the A matrices have a gradient to compare.
    """

    def comparable_spec(spec: ModelSpec) -> ModelSpec:
        return replace(spec, lora=spec.lora.model_copy(update={"dropout": 0.0}), random_init=True)

    specs = job.specs | {role: comparable_spec(spec) for role, spec in job.trained_specs.items()}
    return replace(job, run=job.run.model_copy(update={"moe": Moe(), "lora": specs[POLICY].lora}), specs=specs)


def verify(job: Job, groups: Sequence[Group]) -> VerifyReport:
    job = comparable(job)
    with tempfile.TemporaryDirectory(prefix="megalign-") as folder:
        expected = Path(folder, "expected.safetensors")
        # First, while this process has not imported Megatron and nothing in it is patched.
        if ranks.rank() == 0:
            groups = write_expected(job, groups, expected)
        return run_on_ranks(job.ranks, compare, job, groups, expected)


def compare(job: Job, groups: Sequence[Group], expected: Path) -> VerifyReport:
    """Run the step on this rank, with rank 0's groups. Only rank 0 reads the file of `write_expected`."""
    engines = build_engines(job)
    recipe, groups = build_recipe(job, engines), ranks.broadcast(groups)
    step = [_check_refit(job, engines[POLICY], groups)] if job.run.online else []
    gradients = list[Check]()
    groups = recipe.prepare(groups)
    for name, objective in recipe.objectives().items():
        report = _compare_engine(job, name, engines[name], groups, objective.loss, objective.outputs, expected)
        for collected, checks in [(step, report.step), (gradients, report.gradients)]:
            collected += [replace(check, name=f"{name} {check.name}".strip()) for check in checks]
    return ranks.broadcast(VerifyReport(step, gradients))


def _check_refit(job: Job, engine: "Engine", groups: Sequence[Group]) -> Check:
    """Refit a generator with the engine's weights, sample from it, and check the log-prob gap between the two."""
    settings, generator = job.run.rollout, build_generator(job)
    sequences = [next(group[0].branches()) for group in groups]
    prompts = [sequence.tokens[~sequence.mask].tolist() for sequence in sequences]
    images = [sequence.images for sequence in sequences]
    generator.refit(engine.hf_weights())
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=settings.temperature)
    answers = generator.generate(prompts, sampling, images=images)
    samples = [
        [Sample(prompt + answer.tokens, [False] * len(prompt) + [True] * len(answer.tokens), images=spans)]
        for prompt, spans, (answer,) in zip(prompts, images, answers, strict=True)
    ]
    actual = torch.cat([out.logprobs for out in engine.forward(samples, temperature=settings.temperature)])
    gap = (actual - torch.tensor([value for (answer,) in answers for value in answer.logprobs])).abs().mean()
    return Check("logprob_gap after a refit", float(gap), job.max_logprob_gap)


def _compare_engine(
    job: Job,
    name: str,
    engine: "Engine",
    groups: Sequence[Group],
    loss_function: LossFunction,
    outputs: dict[str, Any],
    expected: Path,
) -> VerifyReport:
    tolerance, is_rank_0 = TOLERANCES[job.run.precision], ranks.rank() == 0

    def read(key: str) -> Tensor:
        with safe_open(expected, "pt") as file:
            return file.get_tensor(f"{name}/{key}").double()

    results = engine.forward(groups, **outputs)
    actual = torch.cat([tensor.flatten() for out in results for tensor in vars(out).values()])
    loss = engine.forward_backward(groups, loss_function, **outputs)["loss"]
    differences, norms = dict.fromkeys(job.specs[name].trained, math.inf), {}
    for key, gradient in engine.hf_gradients():
        if is_rank_0:
            expected_gradient = read(key)
            norms[key] = float(expected_gradient.norm())
            differences[key] = float((gradient.cpu() - expected_gradient).norm())
    norm = engine.step(lr=0.0)
    step = []
    if is_rank_0:
        expected_loss, expected_norm = float(read("loss")), math.hypot(*norms.values())
        # Advantages are centred, so the terms of a policy gradient's loss cancel.
        size = max(abs(expected_loss), 1.0 if job.run.online else 0.0)
        step = [
            Check(
                " and ".join(vars(results[0])).replace("logprobs", "log-probs").removesuffix(" and entropy"),
                float((actual - read("outputs")).abs().max()),
                tolerance.logprobs,
            ),
            Check("loss", _relative(loss - expected_loss, size), tolerance.loss),
            Check("gradient norm", _relative(norm - expected_norm, expected_norm), tolerance.norm),
        ]
    floor = NEGLIGIBLE_FRACTION * statistics.median([size for size in norms.values() if size] or [0])
    # Without RoPE, a key's bias cannot change a softmax. Its gradient is rounding, of a size that the query's shows.
    norms |= {key: norms[key.replace("k_proj", "q_proj")] for key in norms if is_vision(key) and "k_proj.bias" in key}
    gradients = [
        Check(key, _relative(difference, max(norms.get(key, 0), floor)), tolerance.gradient)
        for key, difference in differences.items()
    ]
    return VerifyReport(step, gradients)


def _relative(difference: float, size: float) -> float:
    if not size:
        return math.inf if difference else 0.0
    return abs(difference / size)
