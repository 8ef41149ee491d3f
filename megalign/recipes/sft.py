"""Supervised fine-tuning: the mean negative log-likelihood of a step's scored tokens."""

from typing import TYPE_CHECKING

from megalign.engine.loss import Loss, Outputs
from megalign.recipes.recipe import Recipe

if TYPE_CHECKING:
    from megalign.engine.batch import Batch


class Sft(Recipe):
    lr = 2e-5

    def loss(self, out: Outputs, batch: "Batch") -> Loss:
        return Loss(batch.token_mean(-out.logprobs))
