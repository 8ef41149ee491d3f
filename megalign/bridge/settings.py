"""The settings that shape a Megatron model. Importing them costs nothing."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalign.data.settings import TraceFormat
from megalign.errors import UserError
from megalign.settings import Settings, comma_separated


class Parallel(Settings):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    vpp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    """Takes no ranks of its own: experts are dealt over the tp x cp x dp ranks of a pipeline stage."""
    dp: PositiveInt | None = None
    sequence: bool = True
    overlap: bool = True

    @property
    def replica(self) -> int:
        """The ranks that work on one microbatch."""
        return self.tp * self.pp * self.cp

    @property
    def fewest_replicas(self) -> int:
        return self.ep // math.gcd(self.ep, self.tp * self.cp)

    @property
    def splits_sequence(self) -> bool:
        return self.sequence and self.tp > 1

    def spread_over(self, ranks: int) -> "Parallel":
        """This layout on exactly that many ranks, with `dp` filled in."""
        dp = self.dp or max(1, ranks // self.replica)
        if self.replica * dp != ranks:
            fits = ranks % self.replica == 0
            raise UserError(
                f"parallel: tp={self.tp} x pp={self.pp} x cp={self.cp} x dp={dp} does not make the {ranks} ranks at "
                "hand; " + (f"dp={ranks // self.replica} would" if fits else f"tp x pp x cp must divide {ranks}")
            )
        if dp % self.fewest_replicas:
            raise UserError(f"parallel.ep={self.ep} must divide tp x cp x dp, which is {self.tp * self.cp * dp}")
        return self.model_copy(update={"dp": dp})

    def describe(self) -> str:
        rarer = "".join(f" {key}={size}" for key in ("vpp", "cp", "ep") if (size := getattr(self, key)) > 1)
        return f"tp={self.tp} pp={self.pp} dp={self.dp}{rarer}"


class Lora(Settings):
    rank: PositiveInt | None = None
    """Without one, all the weights are trained."""
    alpha: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Annotated[tuple[str, ...], comma_separated] = ()
    full: Annotated[tuple[str, ...], comma_separated] = ()

    @model_validator(mode="after")
    def _needs_a_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.dropout or self.targets or self.full):
            raise ValueError("set lora.rank to turn LoRA on")
        return self


Pooling = Literal["last", "mean"]


class Scoring(Settings):
    """How a reward model makes one number of a text. An export keeps it in its config."""

    pooling: Pooling = "last"
    trace: TraceFormat | None = None
    """Of a model that writes a trace first, and so keeps its language-model head."""


class Kernels(Settings):
    transformer_engine: bool | Literal["auto"] = "auto"
    apex: bool | Literal["auto"] = "auto"
