"""A loss function's input and result. Recipes import this to declare their settings, so it must not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from megalign.engine.batch import Batch


@dataclass(frozen=True)
class Outputs:
    logprobs: Tensor
    """Of the scored tokens, in fp32: [samples, scored tokens] with zeros as padding, or [scored tokens] for one."""


class Loss:
    """One microbatch's share of the step's loss, and of each metric."""

    def __init__(self, value: Tensor, **metrics: Tensor) -> None:
        self.value = value
        self.metrics = metrics


LossFunction = Callable[[Outputs, "Batch"], Loss]
