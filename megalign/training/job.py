"""A run with its model found, its layout checked and its data tokenised: all that can fail before weights load."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from megalign.bridge.blueprint import Blueprint
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.settings import Parallel
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import Dataset, Loader
from megalign.data.order import Order
from megalign.data.sample import Group
from megalign.errors import UserError
from megalign.platform import ranks
from megalign.platform.device import gpu_count
from megalign.recipes import RECIPES
from megalign.recipes.recipe import Model, Recipe
from megalign.training.settings import Run

if TYPE_CHECKING:
    from megalign.engine.engine import Engine


def load_data(run: Run, checkpoint: Checkpoint) -> tuple[Dataset, dict[str, Dataset]]:
    tokenizer, config = checkpoint.tokenizer(), checkpoint.config
    if not tokenizer.chat_template:
        raise UserError(f"model {run.model} has no chat template; put one in its folder as chat_template.jinja")
    if not tokenizer.is_fast:
        raise UserError(f"the tokenizer of {run.model} cannot say where its tokens lie: it needs a tokenizer.json")
    encoder = ChatEncoder(tokenizer, run.data.template_kwargs)
    max_length = run.data.max_length or config.max_position_embeddings
    return Loader(run.data, encoder, RECIPES[run.method].pairs, max_length, config.vocab_size).load(run.seed)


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
class Job:
    run: Run
    """With `precision` and `parallel.dp` resolved."""
    ranks: int
    blueprint: Blueprint
    reference: Checkpoint
    train: Dataset
    evals: dict[str, Dataset]

    @classmethod
    def prepare(cls, run: Run, layers: int | None = None) -> Self:
        """`layers` cuts the model down to its first so many."""

        def find(name: str) -> Checkpoint:
            checkpoint = Checkpoint.open(name, run.trust_remote_code)
            return checkpoint.cut(layers) if layers else checkpoint

        count = count_ranks(run.parallel)
        parallel, checkpoint = run.parallel.spread_over(count), find(run.model)
        run.moe.check(checkpoint.architecture.experts is not None)
        blueprint = Blueprint(checkpoint, parallel, run.precision, run.train.recompute, run.lora, run.kernels, run.seed)
        blueprint = blueprint.checked()
        train, evals = load_data(run, checkpoint)
        blueprint = blueprint.with_weights()
        checkpoint = blueprint.checkpoint
        reference = find(run.reference).as_reference_of(checkpoint) if run.reference else checkpoint
        resolved = run.model_copy(update={"parallel": parallel, "precision": blueprint.precision})
        return cls(resolved, count, blueprint, reference, train, evals)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.blueprint.checkpoint

    @property
    def datasets(self) -> dict[str, Dataset]:
        """By the key that names each."""
        evals = {f"data.{name.replace('/', '.', 1)}": data for name, data in self.evals.items()}
        return {"data.train": self.train} | evals

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of what each key names."""
        models = {"model": self.checkpoint} | ({"reference": self.reference} if self.run.reference else {})
        return {key: source.fingerprint() for sources in (self.datasets, models) for key, source in sources.items()}

    @property
    def order(self) -> Order:
        return Order(len(self.train.groups), self.run.train.batch_size, self.run.data.shuffle, self.run.seed)

    @property
    def steps(self) -> int:
        return self.run.train.steps or math.ceil(round(self.run.train.epochs * self.order.steps_per_epoch, 6)) or 1

    def batch(self, step: int) -> list[Group]:
        return [self.train.groups[index] for index in self.order.batch(step)]

    def describe(self) -> str:
        run = self.run
        lora = f" with LoRA of rank {run.lora.rank}" if run.lora.rank else ""
        return f"{run.method} of {run.model}{lora} in {run.precision}, {run.parallel.describe()}"

    def recipe(self, model: Model) -> Recipe:
        return RECIPES[self.run.method](self.run.recipe, model)

    def engine(self) -> "Engine":
        # Only ranks wait for Megatron's import, and only once every check has passed.
        from megalign.engine.engine import Engine

        return Engine(
            self.blueprint,
            self.reference,
            optim=self.run.optim,
            moe=self.run.moe,
            microbatch_tokens=self.run.train.microbatch_tokens,
            share_prefixes=self.run.train.share_prefixes,
        )
