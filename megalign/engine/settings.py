"""The settings that an Engine takes. Importing them costs nothing."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from megalign.errors import UserError
from megalign.settings import Settings

Precision = Literal["auto", "fp32", "bf16"]
Beta = Annotated[float, Field(ge=0, lt=1)]

MICROBATCH_TOKENS = 4096


class Parallel(Settings):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt | None = None
    sequence: bool = True

    def spread_over(self, ranks: int) -> "Parallel":
        """This layout on exactly that many ranks, with `dp` filled in."""
        replica = self.tp * self.pp
        dp = self.dp or max(1, ranks // replica)
        if replica * dp != ranks:
            fitting = f"dp={ranks // replica} would" if ranks % replica == 0 else f"tp x pp must divide {ranks}"
            raise UserError(
                f"parallel: tp={self.tp} x pp={self.pp} x dp={dp} does not make the {ranks} ranks at hand; {fitting}"
            )
        return self.model_copy(update={"dp": dp})


class Optim(Settings):
    """AdamW. Weight decay leaves norms and biases alone, and `clip=0` turns clipping off."""

    lr: NonNegativeFloat = 1e-5
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
