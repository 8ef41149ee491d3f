"""The settings of a reward model's head."""

from typing import Literal

from pydantic import PositiveInt

from megalign.data.settings import TraceFormat
from megalign.settings import Settings, omit_if_empty

Pooling = Literal["last", "mean"]


class RewardHead(Settings):
    """How a reward model turns a text into one score. An export stores this in its config."""

    pooling: Pooling = "last"
    trace: TraceFormat | None = None
    """The format of the reasoning trace, if the model writes one before it scores and so keeps its language-model
    head."""
    max_image_tokens: PositiveInt | None = None
    """The `data.max_image_tokens` that the model was trained with, and so scores images at."""

    serializer = omit_if_empty("max_image_tokens")
