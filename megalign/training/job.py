"""A run with its model found, its layout checked and its data tokenised: all that can fail before weights load."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from megalign.bridge.blueprint import Blueprint
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.settings import Parallel
from megalign.data.dataset import Dataset
from megalign.data.order import Order
from megalign.data.prompts import prompts_of
from megalign.data.sample import Group
from megalign.engine.settings import Moe, Optim
from megalign.errors import UserError
from megalign.platform import ranks
from megalign.platform.device import gpu_count
from megalign.recipes.critic import LocalCritic
from megalign.recipes.online import Online, OnlineRecipe
from megalign.recipes.recipe import Recipe
from megalign.rollout.hf import HfGenerator, stop_tokens
from megalign.rollout.rewards import Rewards, check_rewards
from megalign.rollout.sampler import Sampler
from megalign.rollout.settings import GAP_LIMITS
from megalign.training.run_folder import RunFolder
from megalign.training.settings import Run
from megalign.training.sources import Sources, encoder_of, load_data

if TYPE_CHECKING:
    from megalign.engine.engine import Engine

POLICY, CRITIC = "", "critic"
"""The names of a job's engines, which are their folders in a checkpoint too."""


def count_ranks(parallel: Parallel) -> int:
    """The ranks that a launcher has started, or else those to start here."""
    if ranks.launched():
        return ranks.world_size()
    gpus = gpu_count()
    count = parallel.replica * (parallel.dp or max(parallel.fewest_replicas, gpus // parallel.replica))
    if 0 < gpus < count:
        raise UserError(f"parallel: this layout needs {count} GPUs, and this machine has {gpus}")
    return count


@dataclass(frozen=True)
class Phase:
    """Steps on one dataset, with an optimizer and a schedule of their own."""

    round: int
    """0 for a method without rounds."""
    data: Dataset
    order: Order
    before: int
    steps: int

    @property
    def last(self) -> int:
        return self.before + self.steps


@dataclass(frozen=True)
class Job:
    run: Run
    """With `precision` and `parallel.dp` resolved."""
    ranks: int
    blueprint: Blueprint
    reference: Checkpoint
    data: Sources
    critic: Blueprint | None

    @classmethod
    def prepare(cls, run: Run, layers: int | None = None) -> Self:
        """`layers` cuts the models down to their first so many."""

        def find(name: str, scalar: bool = False) -> Checkpoint:
            checkpoint = Checkpoint.open(name, run.trust_remote_code, scalar)
            return checkpoint.cut(layers) if layers else checkpoint

        count, start = count_ranks(run.parallel), _starting_model(run)
        parallel, checkpoint = run.parallel.spread_over(count), find(start)
        run.moe.check(checkpoint.architecture.experts is not None)
        blueprint = Blueprint(checkpoint, parallel, run.precision, run.train.recompute, run.lora, run.kernels, run.seed)
        blueprint = blueprint.checked()
        data = load_data(run, checkpoint)
        if run.online:
            stop_tokens(checkpoint)
            check_rewards(run.rewards, (each for rows in data.named().values() for each in prompts_of(rows.groups)))
        critic = _critic(run, blueprint, find(run.critic.model or run.model, scalar=True)) if run.critic else None
        blueprint = blueprint.with_weights()
        reference, frozen = blueprint.checkpoint, run.reference or run.model
        if frozen != start:
            reference = find(frozen).as_reference_of(reference)
        resolved = run.model_copy(update={"parallel": parallel, "precision": blueprint.precision})
        return cls(resolved, count, blueprint, reference, data, critic)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.blueprint.checkpoint

    @property
    def evals(self) -> dict[str, Dataset]:
        return self.data.evals

    @property
    def blueprints(self) -> dict[str, Blueprint]:
        return {POLICY: self.blueprint} | ({CRITIC: self.critic} if self.critic else {})

    @property
    def inputs(self) -> dict[str, Dataset | Checkpoint]:
        """What a resume has to find unchanged, by the key that names each."""
        found: dict[str, Dataset | Checkpoint] = {}
        for number, data in self.data.rounds.items():
            found[f"data of round {number}" if number else "data.train"] = data
        found |= {f"data.{name.replace('/', '.', 1)}": data for name, data in self.evals.items()}
        found |= {"model": self.checkpoint} | ({"critic": self.critic.checkpoint} if self.critic else {})
        return found | (
            {"reference": self.reference} if self.run.reference or self.reference != self.checkpoint else {}
        )

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {key: source.fingerprint() for key, source in self.inputs.items()}

    @cached_property
    def phases(self) -> list[Phase]:
        run, phases = self.run, list[Phase]()
        for number, data in self.data.rounds.items():
            order = Order(len(data.groups), run.train.batch_size, run.data.shuffle, run.seed)
            steps = run.train.steps or math.ceil(round(run.train.epochs * order.steps_per_epoch, 6)) or 1
            phases.append(
                Phase(number, data, order, phases[-1].last if phases else 0, steps * run.kind.trains(run.recipe))
            )
        return phases

    @property
    def steps(self) -> int:
        return self.phases[-1].last

    @property
    def max_gap(self) -> float:
        return self.run.rollout.max_gap or GAP_LIMITS[self.run.precision]

    def batch(self, step: int) -> list[Group]:
        phase = next((phase for phase in self.phases if step <= phase.last), self.phases[-1])
        return [phase.data.groups[index] for index in phase.order.batch(step - phase.before)]

    def describe(self) -> str:
        run = self.run
        lora = f" with LoRA of rank {run.lora.rank}" if run.lora.rank else ""
        return f"{run.method} of {self.checkpoint.name}{lora} in {run.precision}, {run.parallel.describe()}"

    def engines(self) -> dict[str, "Engine"]:
        engines = {POLICY: self._engine(self.blueprint, self.reference, self.run.optim, self.run.moe)}
        if self.critic and self.run.critic:
            engines[CRITIC] = self._engine(self.critic, self.critic.checkpoint, self.run.critic.optim, Moe())
        return engines

    def rewards(self, stack: ExitStack) -> Rewards:
        rewards = stack.enter_context(closing(Rewards(self.run.rewards, self.run.precision)))
        rewards.start()
        return rewards

    def sampler(
        self,
        engine: "Engine",
        rewards: Rewards,
        pause: Callable[[], None],
        say: Callable[[str], None],
        keep: Callable[[int, Iterable[str]], None],
    ) -> Sampler | None:
        if not (run := self.run).online:
            return None
        generator, encoder = (
            HfGenerator(self.checkpoint, run.precision, run.rollout.batch_size),
            encoder_of(run, self.checkpoint),
        )
        return Sampler(run.rollout, generator, engine.hf_weights, encoder, rewards, run.seed, pause, say, keep)

    def recipe(self, models: Mapping[str, Any], sampler: Sampler | None = None) -> Recipe:
        run, kind = self.run, self.run.kind
        if not issubclass(kind, OnlineRecipe):
            return kind(run.recipe, models[POLICY])
        critic = LocalCritic(run.critic, models[CRITIC], self.steps) if run.critic else None
        return kind(
            run.recipe, models[POLICY], Online(run.rollout, self.max_gap, run.lora.dropout > 0, sampler, critic)
        )

    def _engine(self, blueprint: Blueprint, reference: Checkpoint, optim: Optim, moe: Moe) -> "Engine":
        # Only ranks wait for Megatron's import, and only once every check has passed.
        from megalign.engine.engine import Engine

        train = self.run.train
        packing: dict[str, Any] = {"microbatch_tokens": train.microbatch_tokens, "share_prefixes": train.share_prefixes}
        return Engine(blueprint, reference, optim=optim, moe=moe, **packing)


def _starting_model(run: Run) -> str:
    """A run that starts at a later round takes the model of the round before."""
    first = min(run.kind.rounds(run.recipe), default=1)
    if first == 1:
        return run.model
    if run.output and (earlier := RunFolder(run).round(first - 1) / "model").is_dir():
        return str(earlier)
    if not run.reference:
        raise UserError(
            f"round {first} starts from the model of the round before: put that in OUTPUT/iteration_{first - 1}/model, "
            "or give it as model, and the starting model as reference"
        )
    return run.model


def _critic(run: Run, policy: Blueprint, checkpoint: Checkpoint) -> Blueprint:
    assert run.critic
    if run.critic.model:
        if checkpoint.tokenizer().get_vocab() != policy.checkpoint.tokenizer().get_vocab():
            raise UserError(f"the critic {checkpoint.name} must have the model's tokenizer: it reads the same ids")
        if (size := checkpoint.config.vocab_size) < (needed := policy.checkpoint.config.vocab_size):
            raise UserError(f"the critic {checkpoint.name} has {size} token ids, and the model can sample {needed}")
    checkpoint = checkpoint.cut(run.critic.layers) if run.critic.layers else checkpoint
    try:
        return (
            replace(policy, checkpoint=checkpoint, lora=run.lora.model_copy(update={"full": ()}))
            .checked()
            .with_weights()
        )
    except UserError as error:
        raise UserError(f"the critic: {error}") from error
