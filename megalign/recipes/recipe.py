"""What the loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from numpy.typing import NDArray

from megalign.data.sample import Group
from megalign.engine.loss import Loss, Outputs
from megalign.settings import Settings

if TYPE_CHECKING:
    from megalign.engine.batch import Batch


class Model(Protocol):
    """The part of an Engine that a recipe may use. `verify` also fills it with plain `transformers`."""

    def forward(self, groups: Sequence[Group], *, weights: Literal["current", "reference"]) -> list[Outputs]: ...


class Recipe(ABC):
    section: ClassVar[type[Settings]] = Settings
    """The method's own settings, under its name."""
    lr: ClassVar[float]
    """The default of `optim.lr`."""
    pairs: ClassVar[bool] = False
    uses_reference: ClassVar[bool] = False

    def __init__(self, settings: Any, model: Model) -> None:
        self.settings = settings
        self.model = model

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The groups of a step or an evaluation, with the values that the loss reads."""
        return groups

    def state(self) -> dict[str, NDArray[Any]]:
        """What a checkpoint has to keep of this recipe. It is the same on every rank."""
        return {}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:  # noqa: B027
        """Take back what `state` gave."""

    @abstractmethod
    def loss(self, out: Outputs, batch: "Batch") -> Loss: ...
