"""The frozen reference weights, which wait in CPU memory and are swapped into the model for a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor

from megalign.bridge.lora import without_adapters
from megalign.bridge.model import MegatronModel
from megalign.engine.offload import Offloaded, replica_group
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.vision.tower import VisionTower, frozen_tower
from megalign.platform.device import has_device_memory


class ReferenceWeights:
    """Weights that are read from their checkpoint at first use, so they cost nothing until then.

    Training cannot change them. If the reference is the starting model, only the weights that training changes are
    held: under LoRA, usually none. Between passes, each data-parallel rank keeps only its shard of them.
    """

    def __init__(self, checkpoint: HfCheckpoint, model: MegatronModel) -> None:
        self.checkpoint = checkpoint
        self.model = model
        is_starting_model = checkpoint.files == model.checkpoint.files
        self.slots = [local for local in model.base if local.parameter.requires_grad or not is_starting_model]
        self.tensors: list[Tensor] = []
        self.offloaded: Offloaded | None = None

    @cached_property
    def tower(self) -> VisionTower:
        """The reference's vision tower. It is the model's own if that is frozen and comes from the same checkpoint."""
        return frozen_tower(self.checkpoint, self.model.config.params_dtype)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Swap the reference weights into the model, and turn LoRA's adapters off, for the duration of the block."""
        parameters = [local.parameter for local in self.slots]
        current = [parameter.data for parameter in parameters]
        try:
            tensors = self.tensors or _empty_with_same_layout(current)
            for parameter, tensor in zip(parameters, tensors, strict=True):
                parameter.data = tensor
            if self.offloaded:
                self.offloaded.restore()
            else:
                self.model.weights.load(self.checkpoint.tensor, self.slots)
                self.tensors = tensors
            with without_adapters(self.model.chunks):
                yield
        finally:
            for parameter, data in zip(parameters, current, strict=True):
                parameter.data = data
            self._release()

    def _release(self) -> None:
        held = zip(self.tensors, map(replica_group, self.slots), strict=False)
        # A lone replica on a CPU would gain nothing from a second copy in the same memory.
        movable = ((tensor, group) for tensor, group in held if has_device_memory() or group.size() > 1)
        if self.offloaded:
            self.offloaded.free()
        elif self.tensors:
            self.offloaded = Offloaded(movable)


def _empty_with_same_layout(tensors: list[Tensor]) -> list[Tensor]:
    """Return empty tensors that share storages as these do, so that a grouped GEMM's experts stay contiguous."""
    by_storage = {tensor.untyped_storage(): tensor for tensor in tensors}
    flat = {storage: each.new_empty(storage.nbytes() // each.itemsize) for storage, each in by_storage.items()}
    return [
        flat[tensor.untyped_storage()].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for tensor in tensors
    ]
