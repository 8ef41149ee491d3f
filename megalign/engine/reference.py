"""Frozen weights that wait in host memory, and borrow the model for a pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.lora import without_adapters
from megalign.bridge.model import Model
from megalign.platform.device import to_host


class ReferenceWeights:
    """Read from their checkpoint at first use, so they cost nothing until then, and training cannot change them.

    Of the starting weights, only those that training changes are held: under LoRA, usually none.
    """

    def __init__(self, checkpoint: Checkpoint, model: Model) -> None:
        self.checkpoint = checkpoint
        self.model = model
        same = checkpoint.files == model.checkpoint.files
        self.slots = [slot for slot in model.base if slot.parameter.requires_grad or not same]
        self.held: list[Tensor] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        parameters = [slot.parameter for slot in self.slots]
        current = [parameter.data for parameter in parameters]
        try:
            if self.held:
                for parameter, held in zip(parameters, self.held, strict=True):
                    parameter.data = held.to(parameter.device, non_blocking=True)
            else:
                for parameter in parameters:
                    parameter.data = torch.empty_like(parameter)
                self.model.weights.load(self.checkpoint.tensor, self.slots)
                self.held = [to_host(parameter.data) for parameter in parameters]
            with without_adapters(self.model.chunks):
                yield
        finally:
            for parameter, data in zip(parameters, current, strict=True):
                parameter.data = data
