"""All the settings of a run."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SerializeAsAny

from megalign.data.settings import Data
from megalign.engine.settings import MICROBATCH_TOKENS, Optim, Parallel, Precision
from megalign.settings import Settings


class Train(Settings):
    steps: PositiveInt | None = None
    """Outranks `epochs`."""
    epochs: PositiveFloat = 1.0
    batch_size: PositiveInt = 32
    microbatch_tokens: PositiveInt = MICROBATCH_TOKENS
    share_prefixes: bool = True
    recompute: bool = False
    eval_every: PositiveInt | None = None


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


class Run(Settings):
    method: str
    model: str = Field(min_length=1)
    output: str | None = Field(None, min_length=1)
    reference: str | None = Field(None, min_length=1)
    seed: NonNegativeInt = 0
    precision: Precision = "auto"
    trust_remote_code: bool = False
    data: Data
    train: Train = Train()
    optim: ScheduledOptim = ScheduledOptim()
    parallel: Parallel = Parallel()
    recipe: SerializeAsAny[Settings] = Settings()
    """The method's own section. Users write it under the method's name."""
