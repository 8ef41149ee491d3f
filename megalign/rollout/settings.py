"""The `rollout` and `rewards` sections. Importing them costs nothing."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from megalign.platform import userfile
from megalign.settings import Settings

TopP = Annotated[float, Field(gt=0, le=1)]

GAP_LIMITS = {"fp32": 1e-3, "bf16": 0.2, "fp8": 0.5}
SIMPLE_TOOLS = ("calendar", "calculator")
MAX_REWARD_SECONDS = 1200
"""Under the time for which one rank waits for another."""


class Sampling(Settings):
    """All that decides how tokens are drawn. A temperature of 0 takes the likeliest."""

    samples: PositiveInt = 1
    max_new_tokens: PositiveInt = 256
    temperature: NonNegativeFloat = 1.0
    top_p: TopP = 1.0


class ToolSettings(Settings):
    tools: tuple[str, ...] = ()
    tool_rounds: PositiveInt = 3
    tool_timeout: Annotated[float, Field(gt=0, le=MAX_REWARD_SECONDS)] = 10.0
    tool_workers: Annotated[int, Field(ge=1, le=256)] = 1

    @field_validator("tools", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("tools")
    @classmethod
    def _known(cls, tools: tuple[str, ...]) -> tuple[str, ...]:
        for tool in tools:
            if not (tool in SIMPLE_TOOLS or tool.startswith("weather:") or userfile.is_named(tool)):
                raise ValueError(f"{tool} is none of {', '.join(SIMPLE_TOOLS)}, weather:TABLE.json, file.py:function")
        return tools


class TracingSettings(ToolSettings):
    """Of a tool-augmented reward model that writes its own trace."""

    tools: tuple[str, ...] = SIMPLE_TOOLS
    trace_tokens: PositiveInt = 512


class SamplingChanges(Settings):
    samples: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None


class Evaluation(SamplingChanges):
    passing: float = 1.0
    """The least reward of an answer that counts as right."""
    sets: dict[str, SamplingChanges] = {}


class RolloutSettings(Sampling, ToolSettings):
    engine: Literal["hf"] = "hf"
    temperature: PositiveFloat = 1.0
    batch_size: PositiveInt = 256
    truncated: Literal["keep", "mask", "penalise"] = "keep"
    truncation_penalty: NonNegativeFloat = 1.0
    max_gap: PositiveFloat | None = None
    save_every: NonNegativeInt = 1
    eval: Evaluation = Evaluation()

    def for_set(self, name: str) -> Sampling:
        """Of a held-out set: its own keys outrank those of all evaluations, which outrank training's."""
        keys, merged = set(Sampling.model_fields), dict[str, Any]()
        for layer in (self, self.eval, self.eval.sets.get(name, SamplingChanges())):
            merged |= layer.model_dump(include=keys, exclude_none=True)
        return Sampling(**merged)


class Reward(TracingSettings):
    source: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    weight: float = 1.0
    label: str | None = None
    reads: Literal["completion", "both"] | None = None
    column: str | None = None
    timeout: Annotated[float, Field(gt=0, le=MAX_REWARD_SECONDS)] = 120.0
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    on_error: Literal["stop", "skip"] = "stop"

    @model_validator(mode="before")
    @classmethod
    def _from_a_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _keys_suit_the_source(self) -> Self:
        if self.kind == "classifier" and self.source.endswith(".py"):
            raise ValueError(f"name the function too, as in {self.source}:reward")
        for key, kind in (
            dict.fromkeys(["label", "reads", *TracingSettings.model_fields], "classifier") | {"column": "math"}
        ).items():
            if getattr(self, key) != type(self).model_fields[key].default and self.kind != kind:
                raise ValueError(f"{key} is for a {kind} reward, and {self.source} is a {self.kind}")
        return self

    @property
    def kind(self) -> str:
        return "math" if self.source == "math" else "function" if userfile.is_named(self.source) else "classifier"

    @property
    def title(self) -> str:
        """Its name in metrics and messages."""
        return self.name or (self.source.rpartition(":")[2] if self.kind == "function" else PurePath(self.source).name)
