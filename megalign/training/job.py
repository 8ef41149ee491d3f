"""A run with its model found, its layout checked and its data tokenised: all that can fail before weights load."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from megalign.bridge.blueprint import Blueprint
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.settings import Parallel
from megalign.data.dataset import Dataset
from megalign.data.order import Order
from megalign.data.prompts import prompts_of
from megalign.data.sample import Group
from megalign.errors import UserError
from megalign.platform import ranks
from megalign.platform.device import gpu_count
from megalign.rollout.hf import stop_tokens
from megalign.rollout.rewards import check_rewards
from megalign.rollout.settings import GAP_LIMITS
from megalign.training.run_folder import RunFolder
from megalign.training.settings import Run
from megalign.training.sources import Sources, load_data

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

    @property
    def data_key(self) -> str:
        return f"data of round {self.round}" if self.round else "data.train"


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
        found: dict[str, Dataset | Checkpoint] = {phase.data_key: phase.data for phase in self.phases}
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


def _starting_model(run: Run) -> str:
    """A run that starts at a later round takes the model of the round before."""
    first = min(run.kind.rounds(run.recipe), default=1)
    if first == 1:
        return run.model
    if run.output and (earlier := RunFolder(run).round_model(first - 1)).is_dir():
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
