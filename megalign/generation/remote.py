"""Generate on servers. Only rank 0 sends them requests, while the other ranks poll rank 0 and help with refits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Protocol

import numpy as np
from torch import Tensor

from megalign.data.images.image import ImageSpan
from megalign.errors import UserError
from megalign.generation.generator import Completion, Generator, Request, RequestQueue
from megalign.generation.server_pool import ServerPool
from megalign.generation.settings import Sampling
from megalign.platform import ranks
from megalign.platform.thread_pool import DaemonThreadPool, first_results
from megalign.run_context import RunContext
from megalign.settings import narrow_to


class Transfer(Protocol):
    """The way in which the weights reach the servers. `WeightSender` implements it, and documents its methods."""

    def send(
        self, weights: Iterable[tuple[str, Tensor]], version: int, servers: Sequence[int], pause: Callable[[], None]
    ) -> Mapping[int, Exception]: ...

    def close(self) -> None: ...


class RemoteGenerator(Generator):
    """A generator backed by a `ServerPool`. Rank 0 passes the pool, and every other rank passes None.

    No rank keeps a copy of the weights. A server that has lost them gets them from the model again, by a further refit
    while all ranks `wait`. So the model must not change between a `refit` and the waits that follow it.
    """

    def __init__(self, pool: ServerPool | None, transfer: Transfer | None, context: RunContext) -> None:
        """`transfer` is None if the servers keep the weights that they have."""
        self.pool, self.transfer, self.context = pool, transfer, context
        self.weights: Iterable[tuple[str, Tensor]] | None = None

    def check(self) -> None:
        """Check that every server is compatible with the model. A failure is raised on all ranks."""
        ranks.await_rank_0(self.pool.check() if self.pool else None)

    def refit(self, weights: Iterable[tuple[str, Tensor]], version: int | None = None) -> None:
        """Send the weights to every server that works, even while it has answers in flight.

        `weights` may be iterated again later. The tokens that they sample have `version` in `Completion.versions`.
        """
        self.weights = weights
        if self.pool:
            self.pool.set_version(version)
        self._send_weights()

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Start a request. Any thread of rank 0 may call this at any time, whatever the ranks are doing."""
        assert self.pool
        return self.pool.submit(request)

    def wait[T](self, future: Future[T] | None, pause: Callable[[], None] | None = None) -> T:
        """Return the result of rank 0's future on every rank. Meanwhile, refit any server that has come back.

        Raise `ServersLostError` on every rank if no server is left.
        """
        if self.transfer and self.weights is None:
            raise UserError("the generator has no weights: call refit first")

        def check_servers() -> None:
            if pause:
                pause()
            status = (self.pool.failure(), self.pool.needs_refit()) if self.pool else (None, False)
            failure, needs_refit = ranks.broadcast(status)
            if failure:
                raise failure
            if needs_refit:
                self._send_weights()

        return ranks.await_rank_0(future, check_servers)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int | Sequence[int] = 0,
        pause: Callable[[], None] | None = None,
        images: Sequence[Sequence[ImageSpan]] | None = None,
    ) -> list[list[Completion]]:
        if not self.pool:
            return list(self.wait(None, pause).values())
        key, sampling = tuple(map(int, np.atleast_1d(np.array(seed, object)))), narrow_to(sampling, Sampling)
        futures = [
            self.submit(Request(list(ids), sampling, (*key, index), images=tuple(images[index]) if images else ()))
            for index, ids in enumerate(prompts)
        ]
        try:
            return list(self.wait(first_results(futures, len(futures)), pause).values())
        finally:
            for future in futures:
                future.cancel()

    def serve(self, requests: RequestQueue | None, pause: Callable[[], None] | None = None) -> None:
        if not requests:
            self.wait(None, pause)
            return
        with closing(DaemonThreadPool()) as thread, closing(requests):
            self.wait(thread.submit(self._forward, requests, self.pool), pause)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        if self.transfer:
            self.transfer.close()

    def _forward(self, requests: RequestQueue, pool: ServerPool) -> None:
        """Pass the queue's requests on to the pool until the queue is closed, and then cancel the unfinished ones."""
        unfinished = set[Future[list[Completion]]]()
        while not requests.closed:
            for request, future in requests.take(timeout=ranks.POLL_SECONDS):
                unfinished.add(future)
                future.add_done_callback(unfinished.discard)
                pool.submit(request, future)
        for future in unfinished.copy():
            future.cancel()

    def _send_weights(self) -> None:
        """Send the current weights to the servers that need them, if there are any."""
        if not self.transfer or self.weights is None:
            return
        version, servers = ranks.broadcast((self.pool.version, self.pool.begin_refit()) if self.pool else (0, []))
        failures = self.transfer.send(self.weights, version, servers, self.context.check_stop) if servers else {}
        if self.pool:
            self.pool.finish_refit(failures)
