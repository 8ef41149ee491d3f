"""Direct Preference Optimization (Rafailov et al., 2023). A group is the chosen answer, then the rejected one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray
from pydantic import PositiveFloat

from megalign.data.sample import Group
from megalign.engine.loss import Loss, Outputs
from megalign.recipes.recipe import Model, Recipe
from megalign.recipes.reference import ReferenceLogprobs
from megalign.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

    from megalign.engine.batch import Batch


class DpoSettings(Settings):
    beta: PositiveFloat = 0.1
    loss: Literal["sigmoid"] = "sigmoid"


class Dpo(Recipe):
    section = DpoSettings
    lr = 1e-6
    pairs = True
    uses_reference = True

    def __init__(self, settings: DpoSettings, model: Model) -> None:
        super().__init__(settings, model)
        self.reference = ReferenceLogprobs(model)

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        return self.reference.attach(groups)

    def state(self) -> dict[str, NDArray[Any]]:
        return self.reference.state()

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self.reference.restore(state)

    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        return dpo_loss(out, batch, self.settings.beta)


def dpo_loss(out: Outputs, batch: "Batch", beta: float, least: "Tensor | float" = 0.0) -> Loss:
    """`least` is [pairs]: a lead that the chosen answer needs before it counts as ahead."""
    from torch.nn.functional import logsigmoid

    reward = beta * (out.logprobs - batch["reference_logprobs"]).sum(-1)
    chosen, rejected = reward[0::2], reward[1::2]
    margin = chosen - rejected
    return Loss(
        batch.group_mean(-logsigmoid(margin - least)),
        accuracy=batch.group_mean(margin > 0),
        margin=batch.group_mean(margin),
        chosen_reward=batch.group_mean(chosen),
        rejected_reward=batch.group_mean(rejected),
    )
