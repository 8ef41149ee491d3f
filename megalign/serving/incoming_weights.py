"""A policy worker's side of a refit by broadcast."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from megalign.bridge.buckets import Bucket, TensorInfo
from megalign.errors import UserError, first_line
from megalign.generation.servers.protocol import BucketCall, JoinCall
from megalign.generation.transfer.group import BroadcastGroup, Invitation
from megalign.platform import ranks
from megalign.platform.device import CUDA


@dataclass
class IncomingWeights:
    """One version of the weights, while it arrives."""

    version: int
    missing: dict[str, tuple[int, ...]]
    """The shapes of the tensors that are still to come."""
    timeout: float
    arrived: Iterable[tuple[str, Tensor]] = ()
    """The tensors that the generator has not copied yet."""
    state: Literal["open", "complete", "abandoned"] = "open"
    optional: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the tensors that may still come. A vision tower's do only if they are trained."""
    last_call: float = field(default_factory=time.monotonic)

    def checked_contents(self, call: BucketCall) -> list[TensorInfo]:
        """Return what a bucket holds, and refuse a tensor that is not expected."""
        contents, offset = dict[str, TensorInfo](), 0
        for header in call.tensors:
            info = TensorInfo(header.name, getattr(torch, header.dtype), header.shape)
            if self.missing.get(info.name, self.optional.get(info.name)) != info.shape or info.name in contents:
                raise UserError(f"this model has no further tensor {info.name} of shape {list(info.shape)}")
            if offset % info.dtype.itemsize:
                raise UserError(f"{info.name} is not aligned in its bucket")
            contents[info.name], offset = info, offset + info.nbytes
        return list(contents.values())

    def mark_arrived(self, contents: Iterable[TensorInfo]) -> None:
        self.last_call = time.monotonic()
        for info in contents:
            del (self.missing if info.name in self.missing else self.optional)[info.name]


class BucketReceiver:
    """This rank's membership of the groups of a run's pipeline stages. All ranks make the same calls."""

    def __init__(self) -> None:
        self.groups: dict[str, BroadcastGroup] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def join(self, call: JoinCall) -> None:
        if call.first_rank + ranks.world_size() > call.size or (call.backend == "nccl" and not CUDA):
            raise UserError(f"the worker's {ranks.world_size()} ranks cannot join this group")
        self._leave(call.group)
        invitation, failure = Invitation(call.group, call.backend, call.size, call.address, call.port), None
        try:
            self.groups[call.group] = BroadcastGroup.as_receiver(invitation, call.first_rank + ranks.rank())
            self.groups[call.group].connect()
        except (OSError, RuntimeError) as error:
            failure = f"cannot join the run at {call.address}, port {call.port}: {first_line(error)}"
        self._fail_together(call.group, failure)

    def receive(self, name: str, contents: Sequence[TensorInfo]) -> Mapping[str, Tensor]:
        """Receive a bucket. Its tensors are views of a buffer that the next bucket overwrites."""
        group, size, failure = self.groups[name], sum(info.nbytes for info in contents), None
        if len(self._buffer) < size or self._buffer.device != group.device:
            del self._buffer
            self._buffer = torch.empty(size, dtype=torch.uint8, device=group.device)
        try:
            group.broadcast(self._buffer[:size])
        except RuntimeError as error:
            failure = f"a bucket has not arrived: {first_line(error)}"
        self._fail_together(name, failure)
        return Bucket(contents, self._buffer[:size]).tensors()

    def _fail_together(self, name: str, failure: str | None) -> None:
        if failure := next(filter(None, ranks.gather_on_host(failure)), None):
            self._leave(name)
            raise UserError(failure)

    def _leave(self, name: str) -> None:
        if group := self.groups.pop(name, None):
            group.close()
