"""Direct Preference Optimization (Rafailov et al., 2023). A group is the chosen answer, then the rejected one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat

from megalign.data.sample import Group, Sample, samples_of
from megalign.engine.loss import Loss, Outputs
from megalign.recipes.recipe import Model, Recipe
from megalign.settings import Settings

if TYPE_CHECKING:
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
        self.scored: dict[Sample, Sample] = {}

    def prepare(self, groups: Sequence[Group]) -> Sequence[Group]:
        # The reference is frozen, so a later epoch or evaluation needs no second pass.
        if new := [group for group in groups if group[0] not in self.scored]:
            for sample, out in zip(samples_of(new), self.model.forward(new, weights="reference"), strict=True):
                self.scored[sample] = sample.with_values(reference_logprobs=out.logprobs)
        return [[self.scored[sample] for sample in group] for group in groups]

    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        from torch.nn.functional import logsigmoid

        reward = self.settings.beta * (out.logprobs - batch["reference_logprobs"]).sum(-1)
        chosen, rejected = reward[0::2], reward[1::2]
        margin = chosen - rejected
        return Loss(
            batch.group_mean(-logsigmoid(margin)),
            accuracy=batch.group_mean(margin > 0),
            margin=batch.group_mean(margin),
            chosen_reward=batch.group_mean(chosen),
            rejected_reward=batch.group_mean(rejected),
        )
