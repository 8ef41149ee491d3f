"""Send the weights by CUDA IPC, to servers that share the run's GPUs."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from operator import methodcaller

import torch
from torch.multiprocessing import reductions

from megalign.bridge import buckets
from megalign.bridge.buckets import Bucket, pack
from megalign.generation.transfer.attempt import InFlight, RefitAttempt, call_server, wait_alone
from megalign.generation.transfer.group import gpu_uuid
from megalign.generation.transfer.target import ServerProfile, SharedBuffer
from megalign.generation.transfer.transport import Transport
from megalign.platform import ranks
from megalign.platform.device import CUDA


class IpcTransport(Transport):
    """The transfer method `ipc`.

    Every rank gathers each bucket on its GPU, and the server's process on that GPU copies it from there.
    Server `i` with `n` ranks must be on the GPUs of the run's ranks `i * n` to `i * n + n - 1`, in that order.
    """

    def connects(self, profiles: Collection[ServerProfile]) -> bool:
        return CUDA

    def send(self, attempt: RefitAttempt) -> None:
        attempt.pause_servers(methodcaller("begin_buckets", "ipc"))
        in_flight = InFlight()
        # PyTorch tracks a shared block until it is freed, so a parameter's own memory must not be shared.
        for bucket in pack(attempt.read(own_stage=False, in_flight=in_flight, copy=True)):
            in_flight.start(len(bucket.data), partial(self._start_bucket, attempt, bucket))
            if len(bucket.data) > buckets.BUCKET_BYTES:
                # The wait is a collective here, so it cannot be left to the moment when a rank needs the memory.
                in_flight.wait()
            del bucket
        in_flight.wait()
        attempt.check_complete()
        attempt.call(methodcaller("end_buckets"))

    def _start_bucket(self, attempt: RefitAttempt, bucket: Bucket) -> Callable[[], None]:
        """Collect the handles of a server's GPUs on its first rank, which hands them over."""
        sizes = {index: attempt.profiles[index].ranks for index in attempt.targets}
        index = next((index for index, size in sizes.items() if ranks.rank() // size == index), None)
        buffer = None if index is None else _share(bucket)
        buffers = ranks.gather_on_host(buffer)
        calls = {}
        if index is not None and ranks.rank() % sizes[index] == 0:
            receive = methodcaller("receive_shared", bucket.contents, buffers[ranks.rank() :][: sizes[index]])
            calls[index] = call_server(attempt.targets[index], receive)
        return partial(self._finish, attempt, calls, bucket)

    def _finish(self, attempt: RefitAttempt, calls: Mapping[int, Future[None]], bucket: Bucket) -> None:
        """Keep `bucket` alive on every rank until the servers have answered."""
        wait_alone(calls.values())
        attempt.record(calls)
        attempt.share_failures()


def _share(bucket: Bucket) -> SharedBuffer:
    torch.cuda.current_stream().synchronize()
    return SharedBuffer(str(gpu_uuid()), reductions.reduce_tensor(bucket.data)[1])
