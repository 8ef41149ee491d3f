"""The settings of an Engine's own. Importing them costs nothing."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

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


class ScheduledOptim(Optim):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt | None = None
    """Outranks `warmup_ratio`."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0

    def lr_at(self, step: int, steps: int) -> float:
        """The rate of a step (from 1), on the curves of `transformers`: a warm-up starts at 0."""
        done = step - 1
        warmup = math.ceil(self.warmup_ratio * steps) if self.warmup_steps is None else self.warmup_steps
        if done < warmup:
            return self.lr * done / warmup
        if self.schedule == "constant":
            return self.lr
        progress = (done - warmup) / (steps - warmup)
        left = 1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


class Moe(Settings):
    aux_loss: NonNegativeFloat = 0.0

    def check(self, has_experts: bool) -> None:
        if self.aux_loss and not has_experts:
            raise UserError("moe.aux_loss needs a model with experts, and this one has none")
