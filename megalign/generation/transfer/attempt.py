"""One attempt at a refit: its servers, their failures, and the bucket that is on its way."""

import math
import mmap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import torch
from torch import Tensor

from megalign.bridge import buckets
from megalign.bridge.stream import Content, Selection, WeightStream
from megalign.errors import MegalignError, UserError
from megalign.generation.transfer.target import RefitTarget, ServerProfile
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.families import is_vision
from megalign.platform import ranks, signals
from megalign.platform.device import CUDA
from megalign.rpc.endpoint import ServerUnavailableError

MAPPED_BYTES = 2**14
"""On a CPU, a tensor of at least this size gets pages of its own, which go back to the system when it is freed."""


def in_thread[T](work: Callable[[], T]) -> Future[T]:
    """Start `work` on a thread of its own, which holds up nothing if it hangs."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def call_server[T](target: RefitTarget, work: Callable[[RefitTarget], T]) -> Future[T]:
    def call() -> T:
        with target.endpoint.reporting_malformed_replies():
            return work(target)

    return in_thread(call)


def wait_alone(futures: Iterable[Future[Any]], until_failure: bool = False, seconds: float = math.inf) -> None:
    """Wait on this rank only. After a stop signal, give up on calls that hang, so that the ranks can meet and stop."""
    waiting, deadline = set(futures), time.monotonic() + seconds
    while waiting and time.monotonic() < deadline:
        done, waiting = wait(waiting, ranks.POLL_SECONDS, FIRST_EXCEPTION)
        if (until_failure and any(each.exception() for each in done)) or (not done and signals.received()):
            return


class RefitAttempt:
    """The state that all ranks keep while they send one version of the weights to some servers."""

    def __init__(
        self,
        targets: Mapping[int, RefitTarget],
        weights: WeightStream,
        model: HfCheckpoint,
        version: int,
        check_stop: Callable[[], None],
    ) -> None:
        self.targets = dict(targets)
        """The servers that are still on their way to the new weights, by their indices in the pool."""
        self.weights, self.model, self.version, self.check_stop = weights, model, version, check_stop
        self.content: Content = "merged"
        self.profiles: dict[int, ServerProfile] = {}
        self.failures: dict[int, Exception] = {}
        self.paused: dict[RefitTarget, threading.Event] = {}
        """On rank 0, the servers that may be paused, each with an event that is set when that call has ended."""
        self._tensors_read = 0
        self._uses_stored_names = any(target.uses_stored_names for target in targets.values())

    def call[T](self, work: Callable[[RefitTarget], T], only: Iterable[int] | None = None) -> dict[int, T]:
        """Have rank 0 call all the servers at once. Return the results of those that succeed, on every rank."""
        chosen = self.targets.keys() & set(self.targets if only is None else only)
        futures = {index: call_server(self.targets[index], work) for index in chosen} if ranks.rank() == 0 else {}
        while True:
            outcome = None
            if ranks.rank() == 0 and not wait(futures.values(), ranks.POLL_SECONDS).not_done:
                self.record(futures)
                outcome = {index: futures[index].result() for index in chosen & self.targets.keys()}, self.failures
            if outcome := ranks.broadcast_on_host(outcome):
                self.fail(outcome[1])
                return outcome[0]
            self.check_stop()

    def pause_servers(self, then: Callable[[RefitTarget], object]) -> None:
        """Pause the servers, and call `then` for each."""

        def pause(target: RefitTarget) -> None:
            if target not in self.paused:
                self.paused[target] = ended = threading.Event()
                try:
                    target.pause(self.version)
                finally:
                    ended.set()

        self.call(pause)
        # This is a call of its own, so that it is never made after the run has stopped during a slow pause.
        self.call(then)

    def resume_servers(self, seconds: float) -> None:
        """Unpause the servers that have not got all the weights, and wait up to `seconds` for that."""
        paused = self.paused.copy()

        def resume(target: RefitTarget) -> None:
            # A pause that is still on its way would otherwise take effect afterwards.
            paused[target].wait(seconds / 2)
            target.resume()

        wait([call_server(target, resume) for target in paused], seconds)

    def record(self, futures: Mapping[int, Future[Any]]) -> None:
        """Note, on this rank, each server whose call has failed or has not returned."""
        for index, future in futures.items():
            if not future.done():
                self.fail({index: ServerUnavailableError(f"{self.targets[index].endpoint.url} does not answer")})
            elif isinstance(error := future.exception(), MegalignError):
                self.fail({index: error})
            else:
                future.result()

    def fail(self, errors: Mapping[int, Exception]) -> None:
        for index, error in list(errors.items()):
            # A traceback would keep the bucket and the group of the failed call alive.
            self.failures.setdefault(index, type(error)(*error.args))
            self.targets.pop(index, None)

    def share_failures(self) -> None:
        """Give every rank the failures that any rank has noted. All ranks call this together."""
        for failures in ranks.gather_on_host(self.failures):
            self.fail(failures)

    def read(self, own_stage: bool, in_flight: "InFlight", copy: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Read the weights as the servers name them. `check_complete` must follow, once all stages have done so."""

        def count(named: tuple[str, Tensor]) -> tuple[str, Tensor]:
            # Which of a vision tower's tensors are sent depends on which are trained.
            if not is_vision(named[0]):
                self._tensors_read += self.weights.place.is_first if own_stage else ranks.rank() == 0
            return named

        selection = Selection(self.content, own_stage, copy, in_flight.allocate)
        tensors = map(count, self.weights.read(selection))
        return self.model.naming.to_stored(tensors) if self._uses_stored_names else tensors

    def check_complete(self) -> None:
        """Refuse to finish after too few tensors, since vLLM and SGLang would keep their old ones without a word."""
        sent, needed = sum(ranks.gather_on_host(self._tensors_read)), len(self.model.architecture.shapes)
        if sent != needed:
            raise UserError(f"refit: {sent} tensors were given, and {self.model.name} has {needed}")


class InFlight:
    """The one bucket that is being sent while the next is gathered."""

    def __init__(self) -> None:
        self._finish: Callable[[], object] | None = None
        self._is_large = False

    def start(self, size: int, send: Callable[[], Callable[[], object] | None]) -> None:
        """Wait for the previous bucket, and call `send`, which returns the function that waits for this one."""
        self.wait()
        self._finish, self._is_large = send(), size > buckets.BUCKET_BYTES

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make a whole tensor. First wait, if it would be the second in memory that is larger than a bucket."""
        size = math.prod(shape) * dtype.itemsize
        if self._is_large and size > buckets.BUCKET_BYTES:
            self.wait()
        if CUDA or size < MAPPED_BYTES:
            return buckets.empty(shape, dtype)
        # malloc keeps what is freed, and hundreds of short-lived tensors would fragment its heap by many buckets.
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(*shape)
