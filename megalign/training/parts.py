"""What a rank builds from a job: its engines, its sampler and its recipe."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from megalign.engine.settings import Moe
from megalign.recipes.critic import LocalCritic
from megalign.recipes.online import Online, OnlineRecipe
from megalign.recipes.recipe import Recipe
from megalign.rollout.hf import HfGenerator
from megalign.rollout.rewards import Rewards
from megalign.rollout.sampler import Sampler
from megalign.training.job import CRITIC, POLICY, Job
from megalign.training.sources import encoder_of

if TYPE_CHECKING:
    from megalign.engine.engine import Engine


def engines_of(job: Job) -> dict[str, "Engine"]:
    # Only ranks wait for Megatron's import, and only once every check has passed.
    from megalign.engine.engine import Engine

    run = job.run
    packing = run.train.model_dump(include={"microbatch_tokens", "share_prefixes"})
    engines = {POLICY: Engine(job.blueprint, job.reference, optim=run.optim, moe=run.moe, **packing)}
    if job.critic and run.critic:
        engines[CRITIC] = Engine(job.critic, job.critic.checkpoint, optim=run.critic.optim, moe=Moe(), **packing)
    return engines


def generator_of(job: Job) -> HfGenerator:
    return HfGenerator(job.checkpoint, job.run.precision, job.run.rollout.batch_size)


def sampler_of(
    job: Job,
    engine: "Engine",
    rewards: Rewards,
    pause: Callable[[], None],
    say: Callable[[str], None],
    keep: Callable[[int, Iterable[str]], None],
) -> Sampler | None:
    if not (run := job.run).online:
        return None
    encoder = encoder_of(run, job.checkpoint)
    return Sampler(run.rollout, generator_of(job), engine.hf_weights, encoder, rewards, run.seed, pause, say, keep)


def recipe_of(job: Job, models: Mapping[str, Any], sampler: Sampler | None = None) -> Recipe:
    run, kind = job.run, job.run.kind
    if not issubclass(kind, OnlineRecipe):
        return kind(run.recipe, models[POLICY])
    critic = LocalCritic(run.critic, models[CRITIC], job.steps) if run.critic else None
    return kind(run.recipe, models[POLICY], Online(run.rollout, job.max_gap, run.lora.dropout > 0, sampler, critic))
