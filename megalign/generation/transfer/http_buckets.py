"""Send the weights to policy workers in HTTP requests, as checksummed buckets of bytes, and reassemble them there."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megalign.errors import UserError, WorkerError
from megalign.generation.servers.protocol import RefitCall, TensorChunk
from megalign.generation.transfer.attempt import InFlight, RefitAttempt, call_server, wait_alone
from megalign.generation.transfer.target import RefitTarget
from megalign.generation.transfer.transport import Transport
from megalign.platform import ranks
from megalign.rpc.endpoint import ServerUnavailableError
from megalign.rpc.triton_client import call

BUCKET_BYTES = 2**24


class HttpTransport(Transport):
    """The transfer method `http`, in which rank 0 sends all the weights.

    It is slow, but needs no connection other than that to the worker's URL.
    """

    def send(self, attempt: RefitAttempt) -> None:
        in_flight = InFlight()
        tensors = attempt.read(own_stage=False, in_flight=in_flight)
        if ranks.rank() == 0:
            for message, content in encode_buckets(tensors, attempt.version):
                in_flight.start(len(content), partial(self._start_bucket, attempt, message, content))
            in_flight.wait()
        deque(tensors, maxlen=0)
        attempt.share_failures()
        attempt.check_complete()

    def _start_bucket(self, attempt: RefitAttempt, message: RefitCall, content: NDArray[Any]) -> Callable[[], None]:
        def send(target: RefitTarget) -> None:
            try:
                call(target.endpoint, message, weights=content)
            except WorkerError as error:
                # The bucket may have been damaged in transit, or the worker may have restarted, so allow a retry.
                raise ServerUnavailableError(str(error)) from None

        def finish() -> None:
            wait_alone(calls.values())
            attempt.record(calls)

        calls = {index: call_server(target, send) for index, target in attempt.targets.items()}
        return finish


def _byte_view(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def encode_buckets(
    tensors: Iterable[tuple[str, Tensor]], version: int
) -> Iterator[tuple[RefitCall, NDArray[np.uint8]]]:
    """Yield each bucket's header and content [bytes]. A large tensor spans several buckets.

    A bucket is overwritten once the second after it is requested.
    """
    buffers = torch.empty(2, BUCKET_BYTES, dtype=torch.uint8)
    chunks: list[TensorChunk] = []
    used = bucket = 0

    def finished(last: bool) -> tuple[RefitCall, NDArray[np.uint8]]:
        content = buffers[bucket % 2, :used].numpy()
        checksum = zlib.crc32(content.data)
        return RefitCall(version=version, bucket=bucket, last=last, pieces=chunks, checksum=checksum), content

    for name, tensor in tensors:
        metadata = {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}
        start = 0
        while start < tensor.nbytes:
            if used == BUCKET_BYTES:
                yield finished(last=False)
                chunks, used, bucket = [], 0, bucket + 1
            size = min(tensor.nbytes - start, BUCKET_BYTES - used)
            buffers[bucket % 2, used : used + size].copy_(_byte_view(tensor)[start : start + size])
            chunks.append(TensorChunk.model_validate(metadata | {"start": start, "size": size}))
            start, used = start + size, used + size
        # Free this tensor before the next one is made.
        del tensor
    if chunks:
        yield finished(last=True)


class WeightReceiver:
    """The buffer in CPU memory that collects one version's weights until all of them have arrived."""

    def __init__(
        self, version: int, shapes: Mapping[str, tuple[int, ...]], optional: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Expect all the tensors of `shapes`, and accept any of `optional`, which are a vision tower's."""
        self.version, self.required, self.shapes = version, shapes, {**shapes, **optional}
        self.next_bucket = 0
        self.tensors: dict[str, Tensor] = {}
        self.received = dict.fromkeys(self.shapes, 0)

    def add(self, message: RefitCall, content: NDArray[np.uint8]) -> None:
        """Copy one bucket's `content` [bytes] into the tensors.

        A bucket that is out of order or damaged is refused and changes nothing. After any other error, the transfer has
        to start again.
        """
        if (message.version, message.bucket) != (self.version, self.next_bucket):
            raise UserError(
                f"bucket {message.bucket} of version {message.version} is out of order: start from bucket 0"
            )
        if zlib.crc32(content.data) != message.checksum or sum(chunk.size for chunk in message.pieces) != len(content):
            raise UserError(f"bucket {message.bucket} is damaged: its checksum or its size is wrong")
        used = 0
        for chunk in message.pieces:
            self._copy_chunk(chunk, content[used : used + chunk.size])
            used += chunk.size
        self.next_bucket += 1
        expected = {**self.required, **self.tensors} if message.last else {}
        if incomplete := [name for name in expected if not self._is_complete(name)]:
            raise UserError(f"{len(incomplete)} tensors are missing or incomplete, such as {incomplete[0]}")

    def _copy_chunk(self, chunk: TensorChunk, content: NDArray[np.uint8]) -> None:
        if chunk.shape != self.shapes.get(chunk.name):
            raise UserError(f"this model has no tensor {chunk.name} of shape {list(chunk.shape)}")
        dtype, end = getattr(torch, chunk.dtype), chunk.start + chunk.size
        if chunk.name not in self.tensors:
            self.tensors[chunk.name] = torch.empty(chunk.shape, dtype=dtype)
        tensor = self.tensors[chunk.name]
        if tensor.dtype != dtype or chunk.start != self.received[chunk.name] or end > tensor.nbytes:
            raise UserError(f"a chunk of {chunk.name} does not continue the one before it")
        _byte_view(tensor).numpy()[chunk.start : end] = content
        self.received[chunk.name] = end

    def _is_complete(self, name: str) -> bool:
        return name in self.tensors and self.received[name] == self.tensors[name].nbytes
