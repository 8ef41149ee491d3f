"""The base class of recipes. A recipe implements one training method, such as DPO, for the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from numpy.typing import NDArray

from megalign.data.sample import Group
from megalign.engine.loss import Loss, LossFunction, Outputs
from megalign.recipes.logprob_store import LogprobStore
from megalign.recipes.requirements import POLICY, Phase, Requirements
from megalign.rollout.settings import RolloutSettings
from megalign.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from megalign.engine.batch import Batch
    from megalign.rollout.sampler import Sampler
    from megalign.tools.tracer import TraceFunction

COUNTS = ("tokens", "computed_tokens")
"""The engine's metrics that are counts: all input tokens, and those left after sharing prefixes. The rest are means."""
NO_UPDATE = {"loss": 0.0, "grad_norm": 0.0} | dict.fromkeys(COUNTS, 0)
"""The metrics of a step that has no samples left to train on."""


class RecipeModel(Protocol):
    """The methods of `Engine` that a recipe may call. `Engine` documents them.

    This is a protocol so that `megalign verify` can give a recipe a plain `transformers` model to compare with.
    """

    def forward(
        self, groups: Sequence[Group], *, weights: Literal["current", "reference"] = ..., temperature: float = ...
    ) -> list[Outputs]: ...

    def logprobs(self, groups: Sequence[Group], *, weights: Literal["current", "reference"] = ...) -> "Tensor": ...

    def evaluate(self, groups: Sequence[Group], loss: LossFunction, **outputs: Any) -> dict[str, float]: ...

    def forward_backward(self, groups: Sequence[Group], loss: LossFunction, **outputs: Any) -> dict[str, float]: ...

    def step(self, lr: float) -> float: ...


@dataclass(frozen=True)
class StepInfo:
    number: int
    """The step's number in the whole run, from 1."""
    lr: float
    rows_of: Callable[[int], Sequence[Group]] = lambda batch: ()
    """A function that returns the rows of any batch by its number, for a method that takes several in one step."""


@dataclass(frozen=True)
class Objective:
    """The loss that trains one of a recipe's models."""

    loss: LossFunction
    outputs: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments of `forward_backward` that choose what the model outputs, such as `entropy=True`."""


@dataclass(frozen=True)
class Resources:
    """What a run builds for its recipe, according to the recipe's `Requirements`."""

    models: Mapping[str, Any]
    """The policy and the extra models by role. Each is an `Engine`, or an HTTP client for a remote model."""
    total_steps: int
    rollout: RolloutSettings
    max_logprob_gap: float
    """The largest mean |sampler log-prob - trainer log-prob| that a rollout may have before the run stops."""
    has_dropout: bool = False
    """Whether the training forward pass uses dropout, so that its log-probs cannot serve as the old log-probs."""
    sampler: "Sampler | None" = None
    """The rollout sampler, which generates answers and computes their rewards. Only online training has one."""
    generate_traces: "TraceFunction | None" = None
    """The function with which a tool-augmented reward model generates its tool calls. It returns token ids."""
    reference_cache: LogprobStore | None = None
    """Where a recipe may keep the reference log-probs that it will need again. Only a training run has one."""


class Recipe(ABC):
    """A training method. A subclass has to define only `loss`."""

    section: ClassVar[type[Settings]] = Settings
    """The class of the method's own settings, which users write under the method's name."""
    lr: ClassVar[float] = 1e-5
    """The default of `optim.lr`."""
    pairs: ClassVar[bool] = False
    """Whether each row gives a chosen and a rejected answer, or else one answer. `requirements` offers more kinds."""
    uses_reference: ClassVar[bool] = False
    """Whether the recipe uses a reference model. Override `requirements` instead if that depends on the settings."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """This method's config keys that may differ when a run is resumed, as glob patterns such as `ppo.critic.*`."""
    online_setting: ClassVar[str | None] = None
    """The setting that switches this offline method to generating its own answers. Error messages suggest it."""

    resources: Resources

    def __init__(self, settings: Any, model: RecipeModel) -> None:
        self.settings = settings
        self.model = model

    @classmethod
    def create(cls, settings: Any, resources: Resources) -> Self:
        recipe = cls(settings, resources.models[POLICY])
        recipe.resources = resources
        return recipe

    @classmethod
    def variant(cls, settings: Any) -> type["Recipe"]:
        """Return the recipe class to use for these settings. Override it if a setting selects another class."""
        return cls

    @classmethod
    def requirements(cls, settings: Any) -> Requirements:
        """Return the kind of data, the models and the phases that the recipe needs with these settings."""
        return Requirements(rows="pair" if cls.pairs else "answer", reference=cls.uses_reference)

    @classmethod
    def runs_reference(cls, settings: Any) -> bool:
        """Return whether the memory estimate should count the reference model. A KL weight of 0 never loads it."""
        return cls.requirements(settings).reference

    def begin_phase(self, phase: Phase, rows: Sequence[Group], output: Path) -> None:  # noqa: B027
        """Prepare one of `Requirements.phases`. `output` is the run folder.

        The loop calls this before the phase's first step, and again when it resumes in the middle of the phase.
        """

    @property
    def outputs(self) -> dict[str, Any]:
        """The keyword arguments of `forward_backward` that choose what the model outputs, such as `entropy=True`."""
        return {}

    def objectives(self) -> dict[str, Objective]:
        """Return the loss of each trained model by its role, for `megalign verify` to compare with `transformers`."""
        return {POLICY: Objective(self.loss, self.outputs)}

    def prefetch(self, rows: Sequence[Group]) -> None:  # noqa: B027
        """Do host work for an offline step ahead of time. This runs on a thread, so it must not call the model."""

    def step(self, rows: Sequence[Group], step: StepInfo) -> dict[str, float]:
        """Train on one batch of the dataset, which has a group of samples for each row, and return the metrics."""
        return self.update(self.prepare(rows), step)

    def update(self, groups: Sequence[Group], step: StepInfo) -> dict[str, float]:
        """Take one optimizer step on groups that `prepare` has returned."""
        if not groups:
            return dict(NO_UPDATE)
        metrics = self.model.forward_backward(groups, self.loss, **self.outputs)
        return metrics | {"grad_norm": self.model.step(step.lr)}

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Attach the values that the loss reads, such as reference log-probs, to a step's or an evaluation's groups."""
        return groups

    def held_out(self, rows: Sequence[Group]) -> tuple[Sequence[Group], LossFunction]:
        """Return the groups and the loss with which held-out rows are evaluated."""
        return self.prepare(rows), self.loss

    def state(self) -> dict[str, NDArray[Any]]:
        """Return the recipe's own state for a checkpoint. It must be the same on every rank."""
        return {}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:  # noqa: B027
        """Load the arrays that `state` returned."""

    @abstractmethod
    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        """Return one microbatch's share of the step's loss.

        The engine adds up the shares of all microbatches. So average with `batch.token_mean`, `batch.sample_mean` or
        `batch.group_mean`, which divide by the counts of the whole step. A plain `.mean()` gives wrong gradients.
        """
