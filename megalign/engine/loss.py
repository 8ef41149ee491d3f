"""A loss function's input and result. Recipes import this to declare their settings, so it must not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from torch import Tensor

    from megalign.engine.batch import Batch


@dataclass(frozen=True, init=False)
class Outputs:
    """Each is fp32: [samples, scored tokens] with zeros as padding, or [scored tokens] for one sample."""

    logprobs: Tensor
    # These may be absent, so they are no fields: `dataclasses.replace` and `asdict` would read them.
    if TYPE_CHECKING:
        entropy: Tensor
        """Of the distribution that each token comes from, if the call asked for it."""
        values: Tensor
        """A critic's, in place of the other two: of the state before each token."""
        scores: Tensor
        """A reward model's: [samples], or one number for one sample."""
        kl: Tensor
        """With a teacher, in place of the log-probs: between its distribution and the model's, for each token."""

    def __init__(self, logprobs: Tensor | None = None, **others: Tensor) -> None:
        vars(self).update(others if logprobs is None else {"logprobs": logprobs, **others})

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{name}={tensor!r}' for name, tensor in vars(self).items())})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this pass gave {' and '.join(vars(self))}, not {name}")


@dataclass(frozen=True)
class Teacher:
    """Asks a pass for `Outputs.kl`."""

    model: Any
    """An Engine that is never trained, with the student's vocabulary and precision."""
    reverse: bool


class Loss:
    """One microbatch's share of the step's loss, and of each metric."""

    def __init__(self, value: Tensor, **metrics: Tensor) -> None:
        self.value = value
        self.metrics = metrics


LossFunction = Callable[[Outputs, "Batch"], Loss]
