"""The settings of an Engine's own. Importing them costs nothing."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, WrapValidator

from megalign.errors import UserError
from megalign.settings import Settings

Precision = Literal["auto", "fp32", "bf16", "fp8"]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _tokens(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError("give a number of tokens above 0, or auto") from None


Tokens = Annotated[PositiveInt | Literal["auto"], WrapValidator(_tokens)]
INFERENCE_TOKENS = 4096
"""What `auto` means for a model that is never trained, and so keeps no activations."""


class Optim(Settings):
    """AdamW."""

    lr: NonNegativeFloat = 1e-5
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Not applied to norms or biases."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay of the first and the second moment."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    offload: bool = False
    """Keep the optimizer's state, and take its step, on the host."""


class ScheduledOptim(Optim):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, `linear` or `cosine`, on the curves of `transformers`."""
    min_lr: NonNegativeFloat = 0.0
    """Where a falling schedule ends."""
    warmup_steps: NonNegativeInt | None = None
    """Outranks `optim.warmup_ratio`. A warm-up's first step has a rate of 0."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps that warm up."""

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
    """The weight of the routers' auxiliary loss. See docs/parallelism.md#experts."""

    def check(self, has_experts: bool) -> None:
        if self.aux_loss and not has_experts:
            raise UserError("moe.aux_loss needs a model with experts, and this one has none")
