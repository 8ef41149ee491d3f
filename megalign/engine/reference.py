"""Frozen weights that wait in host memory, and borrow the model for a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.model import load_weights
from megalign.platform.device import to_host


class ReferenceWeights:
    """Read from their checkpoint at first use, so they cost nothing until then, and training cannot change them."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.checkpoint = checkpoint
        self.model = model
        self.held: list[Tensor] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        parameters = list(self.model.parameters())
        current = [parameter.data for parameter in parameters]
        try:
            if self.held:
                for parameter, held in zip(parameters, self.held, strict=True):
                    parameter.data = held.to(parameter.device, non_blocking=True)
            else:
                for parameter in parameters:
                    parameter.data = torch.empty_like(parameter)
                load_weights(self.checkpoint, self.model)
                self.held = [to_host(parameter.data) for parameter in parameters]
            yield
        finally:
            for parameter, data in zip(parameters, current, strict=True):
                parameter.data = data
