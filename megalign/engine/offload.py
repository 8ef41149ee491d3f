"""Free an idle model's device memory, and keep its contents in CPU memory meanwhile."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.bridge.model import MegatronModel
from megalign.bridge.weights import LocalParameter
from megalign.engine.optimizer import Optimizer
from megalign.hf.architecture import is_expert
from megalign.platform.device import to_host

from megatron.core import parallel_state

PINNED_BYTES = 2**26
"""PyTorch rounds each pinned allocation up to a power of two, so large tensors are copied in pieces of this size."""


def replica_group(local: LocalParameter) -> Any:
    """Return the group of ranks that hold identical copies of this parameter."""
    if is_expert(local.name):
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


class _CpuShard:
    """This rank's shard, in CPU memory, of a storage whose contents are the same on all the ranks of `group`."""

    def __init__(self, tensor: Tensor, group: Any) -> None:
        self.storage, self.group = tensor.untyped_storage(), group
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(self.storage)
        rank, count = (group.rank(), group.size()) if group else (0, 1)
        size = len(self.bytes) // count
        self.sharded, self.shard = self.bytes[: size * count], self.bytes[size * rank : size * (rank + 1)]
        # Every rank keeps the few bytes that do not divide.
        self.chunks = [chunk for chunk in (*self.shard.split(PINNED_BYTES), self.bytes[size * count :]) if len(chunk)]
        self.saved = [to_host(chunk) for chunk in self.chunks]

    def restore(self) -> None:
        self.storage.resize_(len(self.bytes))
        for chunk, saved in zip(self.chunks, self.saved, strict=True):
            chunk.copy_(saved, non_blocking=True)
        if len(self.shard) < len(self.sharded):
            dist.all_gather_into_tensor(self.sharded, self.shard, group=self.group)


class Offloaded:
    """Tensors that keep their shapes and views, but have no memory until `restore` is called.

    Each comes with the group of ranks that hold identical copies of it, or None. The copy in CPU memory is sharded over
    those ranks.
    """

    def __init__(self, tensors: Iterable[tuple[Tensor, Any]]) -> None:
        distinct = {id(tensor.untyped_storage()): (tensor, group) for tensor, group in tensors}
        self.copies = [_CpuShard(tensor, group) for tensor, group in distinct.values()]
        self.free()

    def free(self) -> None:
        """Free the tensors' memory. Any changes since `restore` are lost."""
        self.is_offloaded = True
        for copy in self.copies:
            copy.storage.resize_(0)

    def restore(self) -> None:
        """Allocate the tensors again, and copy their contents back. All the ranks must call this together."""
        if self.is_offloaded:
            for copy in self.copies:
                copy.restore()
        self.is_offloaded = False


class IdleOffload:
    """Keeps a critic or a teacher off the device between its calls."""

    def __init__(self, model: MegatronModel) -> None:
        self.model = model
        self.weights: Offloaded | None = None
        self.state: Offloaded | None = None
        self.gradients: dict[Any, int] = {}
        """The size of each gradient buffer that has been freed. Between steps they hold nothing worth a copy."""

    def restore(self, training: bool) -> None:
        """Bring the weights back, and for `training` also the optimizer's state and the gradient buffers."""
        if self.weights:
            self.weights.restore()
        if not training:
            return
        if self.state:
            self.state.restore()
        for storage, size in self.gradients.items():
            storage.resize_(size)
        self.weights, self.state, self.gradients = None, None, {}

    def release(self, optimizer: Optimizer | None) -> None:
        """Move the weights and any optimizer state to CPU memory, and free the gradient buffers."""
        parameters = self.model.weights.slots + self.model.tower_slots
        if optimizer and not self.state:
            # In fp32, the optimizer's copy of a weight is the parameter itself.
            weights = {id(local.parameter.untyped_storage()) for local in parameters}
            state = [tensor for _, _, tensors in optimizer.shards() for tensor in tensors.values()]
            self.state = Offloaded(
                (tensor, None) for tensor in state if tensor.is_cuda and id(tensor.untyped_storage()) not in weights
            )
            storages = [buffer.untyped_storage() for buffer in optimizer.gradient_buffers()]
            self.gradients = {storage: storage.nbytes() for storage in storages}
            for storage in storages:
                storage.resize_(0)
        self.weights = self.weights or Offloaded((local.parameter, replica_group(local)) for local in parameters)
        self.weights.free()
