"""All the settings of a run."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
)

from megalign.bridge.settings import Kernels, Lora, Parallel
from megalign.data.settings import Data
from megalign.engine.settings import MICROBATCH_TOKENS, Moe, Optim, Precision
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
    skip_non_finite: NonNegativeInt = 0
    time_limit: PositiveFloat | None = None
    """In seconds."""

    @field_validator("time_limit", mode="before")
    @classmethod
    def _seconds(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", value.strip().lower()):
            return float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]
        if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)", value.strip()):
            return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
        raise ValueError("give seconds, or a time such as 90m, 3.5h or 03:30:00")


class Checkpoints(Settings):
    every: PositiveInt | None = None
    """In steps. Without it, a run saves by the clock."""
    keep: NonNegativeInt = 2
    best: str | None = Field(default=None, min_length=1)
    start_from: str | None = Field(default=None, min_length=1)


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
    checkpoint: Checkpoints = Checkpoints()
    lora: Lora = Lora()
    moe: Moe = Moe()
    kernels: Kernels = Kernels()
    recipe: SerializeAsAny[Settings] = Settings()
    """The method's own section. Users write it under the method's name."""
