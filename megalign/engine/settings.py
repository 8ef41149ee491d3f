"""The settings of an Engine's own. Importing them costs nothing."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from megalign.errors import UserError
from megalign.settings import Settings

Precision = Literal["auto", "fp32", "bf16", "fp8"]
Beta = Annotated[float, Field(ge=0, lt=1)]

MICROBATCH_TOKENS = 4096


class Optim(Settings):
    """AdamW. Weight decay leaves norms and biases alone, and `clip=0` turns clipping off."""

    lr: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    offload: bool = False


class Moe(Settings):
    aux_loss: NonNegativeFloat = 0.0

    def check(self, has_experts: bool) -> None:
        if self.aux_loss and not has_experts:
            raise UserError("moe.aux_loss needs a model with experts, and this one has none")
