"""All the settings of a run."""

import re
from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
)

from megalign.bridge.quantize_settings import Quantize
from megalign.bridge.settings import Kernels, Lora, Parallel
from megalign.data.settings import Data
from megalign.engine.settings import MICROBATCH_TOKENS, Moe, Precision, ScheduledOptim
from megalign.recipes import find_recipe
from megalign.recipes.critic import CriticSettings
from megalign.recipes.online import OnlineRecipe
from megalign.recipes.recipe import Recipe, Wants
from megalign.rollout.settings import Reward, RolloutSettings
from megalign.settings import Settings, one_or_many
from megalign.training.log_settings import Log
from megalign.training.placement import Slurm, Workers
from megalign.training.watch_settings import Watch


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
    quantize: Quantize = Quantize()
    log: Log = Log()
    watch: Watch = Watch()
    slurm: Slurm = Slurm()
    workers: Workers = Workers()
    rollout: RolloutSettings = RolloutSettings()
    rewards: Annotated[tuple[Reward, ...], one_or_many(str, dict)] = ()
    recipe: SerializeAsAny[Settings] = Settings()
    """The method's own section. Users write it under the method's name."""

    @property
    def kind(self) -> type[Recipe]:
        return find_recipe(self.method).variant(self.recipe)

    @property
    def wants(self) -> Wants:
        return self.kind.wants(self.recipe)

    @property
    def online(self) -> bool:
        return issubclass(self.kind, OnlineRecipe)

    @property
    def critic(self) -> CriticSettings | None:
        kind = self.kind
        return kind.critic_of(self.recipe) if issubclass(kind, OnlineRecipe) else None

    def __getstate__(self) -> dict[Any, Any]:
        """A rank cannot import the class of a user's own section by its name, so that travels as plain values."""
        state = super().__getstate__()
        return state | {"__dict__": state["__dict__"] | {"recipe": self.recipe.model_dump()}}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        vars(self)["recipe"] = find_recipe(self.method).section.model_validate(self.recipe)
