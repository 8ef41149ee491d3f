"""What a recipe declares about itself, so that the loop, the checkpoints and the settings need not know its method."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from megalign.data.settings import RowKind, TraceSettings
from megalign.engine.settings import ScheduledOptim
from megalign.hf.settings import RewardHead

if TYPE_CHECKING:
    from megalign.hf.checkpoint import HfCheckpoint
    from megalign.run_context import RunContext

POLICY = ""
"""The role of the model that a run trains and exports. A role is also the model's folder inside a checkpoint."""


@dataclass(frozen=True)
class RemoteSave:
    """Identifies the state that a worker has saved for one of a run's checkpoints."""

    name: str
    owner: str | None
    """The name under which the worker files this run's saves."""


class RemoteModel(Protocol):
    """A model that is trained on a worker, which also stores its state. Every rank makes the same calls."""

    def check(self) -> None:
        """Raise unless the worker answers and suits the policy."""

    def save(self, step: int, keep: Iterable[int]) -> RemoteSave:
        """Make the worker save its state. It may delete this run's saves of all steps but those in `keep`."""

    def restore(self, save: RemoteSave | None) -> None:
        """Return the worker to a save, or without one, to its starting weights."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class RemoteSetup:
    """What the client of a `RemoteModel` needs to know about the run."""

    policy: "HfCheckpoint"
    total_steps: int
    run_id: str
    """A digest of the run folder's path."""
    context: "RunContext"
    has_images: bool = False
    """Whether any of the run's rows has an image."""


@dataclass(frozen=True)
class ExtraModel:
    """A model that a recipe needs beside the policy. It reads the policy's token ids, and runs in the same layout."""

    key: str
    """The dotted key that names the model. Its keys `optim` and `url`, if it has them, are in the same section."""
    name: str | None = None
    """A hub name or a folder. By default, the run's `model`."""
    optim: ScheduledOptim | None = None
    """The settings of its optimizer. A model with one is saved in every checkpoint; a model without one is frozen."""
    value_head: bool = False
    layers: int | None = None
    """If given, only this many of the model's first layers are kept."""
    connect: Callable[[RemoteSetup], RemoteModel] | None = None
    """If given, the model runs on a worker, and this function makes its client."""

    @property
    def section(self) -> str:
        return self.key.rpartition(".")[0]


@dataclass(frozen=True)
class Phase:
    """A part of a run that has its own data, optimizer state and learning-rate schedule, and exports its own model."""

    name: str
    """Its name in messages, such as `round 2`."""
    folder: str
    """The subfolder of `output` for its files. Its model is exported to `FOLDER/model`."""
    previous_folder: str | None = None
    """The folder of the phase before. A run that begins with this phase starts from the model in there."""
    data: str | None = None
    """Its training data. By default, the run's."""
    data_key: str | None = None
    """The key that gave `data`."""
    trains: bool = True
    """If false, the phase takes no steps, and only `Recipe.begin_phase` runs."""


@dataclass(frozen=True)
class Requirements:
    """The data, the models and the phases that a recipe needs with given settings."""

    rows: RowKind
    """What the recipe takes from each row of the data."""
    reference: bool = False
    """Whether the recipe may run the frozen reference model."""
    margins: bool = False
    """Whether the recipe reads a row's `margin`."""
    reward_head: RewardHead | None = None
    """If given, the policy is a reward model with this head."""
    trace: TraceSettings | None = None
    """If given, the rows are encoded with their tool traces, and the recipe can generate traces."""
    models: Mapping[str, ExtraModel] = field(default_factory=dict)
    """The models beside the policy, by role."""
    phases: tuple[Phase, ...] = ()
    """The run's phases. If there are none, the whole run trains on `data.train` with one schedule."""

    @property
    def local_models(self) -> dict[str, ExtraModel]:
        """The extra models that run in the training processes, by role."""
        return {role: model for role, model in self.models.items() if not model.connect}
