"""The interface through which a run generates answers, whichever engine is behind it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from megalign.generation.settings import Sampling

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from megalign.data.images.image import ImageSpan


@dataclass(frozen=True)
class Completion:
    """One generated answer to a prompt."""

    tokens: list[int]
    """The generated token ids, including the stop token if there was one."""
    logprobs: list[float]
    """Each token's log-prob at the sampling temperature (at 1 for greedy decoding), before top-k and top-p."""
    finish: Literal["stop", "length"]
    versions: list[int] | None = None
    """The version of the weights that sampled each token. It is None if the generator's weights could not change."""
    experts: "NDArray[np.int16] | None" = field(default=None, compare=False)
    """The experts that each token was routed to, if `Sampling.router_replay` is set.

    The shape is [prompt tokens + generated tokens - 1, expert layers, experts per token].
    """


@dataclass(frozen=True)
class Request:
    """One prompt to answer `sampling.samples` times, independently of any other request."""

    prompt: list[int]
    sampling: Sampling
    seed: tuple[int, ...]
    """With an answer's sample number, this alone decides the answer's random numbers."""
    stop_tokens: tuple[int, ...] | None = None
    """Tokens that end an answer in place of the model's own."""
    session: tuple[int, ...] | None = None
    """What the requests of one episode have in common. They go to the same server, which has their cache."""
    images: tuple["ImageSpan", ...] = ()
    """The prompt's images, each with its place among the prompt's tokens."""

    def cache_keys(self) -> list[Hashable]:
        """Return a key for each of the prompt's tokens. Two prompts have a prefix in common as far as these are equal.

        A key is the token's id, except that the first token of an image stands for the image's content and whole span.
        """
        keys: list[Hashable] = list(self.prompt)
        for span in self.images:
            keys[span.start] = span.image.key, tuple(self.prompt[span.start : span.stop])
        return keys


type Submit = Callable[[Request], Future[list[Completion]]]
"""A thread-safe function that starts to generate a request's answers. Cancelling the future drops the request."""


def images_argument(images: Sequence[Sequence["ImageSpan"]]) -> dict[str, Sequence[Sequence["ImageSpan"]]]:
    """Return `images` as a keyword argument of `Generator.generate`, or no argument if no prompt has an image."""
    return {"images": images} if any(images) else {}


class RequestQueue:
    """The requests that wait for a generator. Any thread of rank 0 may add to them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Request, Future[list[Completion]]]] = []
        self._changed = threading.Condition()
        self.closed = False

    def submit(self, request: Request) -> Future[list[Completion]]:
        future = Future[list[Completion]]()
        with self._changed:
            if self.closed:
                future.cancel()
            else:
                self._waiting.append((request, future))
                self._changed.notify_all()
        return future

    def take(self, timeout: float = 0) -> list[tuple[Request, Future[list[Completion]]]]:
        """Remove and return the waiting requests. If there are none, wait up to `timeout` seconds for one."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.closed, timeout)
            taken, self._waiting = self._waiting, []
        return [(request, future) for request, future in taken if not future.cancelled()]

    def close(self) -> None:
        """End `Generator.serve`, and cancel the requests that it has not taken."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()
        for _, future in self.take():
            future.cancel()


class Generator(ABC):
    """A source of sampled answers. Every rank makes the same calls with the same arguments and gets the same
    results.
    """

    @abstractmethod
    def refit(self, weights: Iterable[tuple[str, "Tensor"]]) -> None:
        """Replace the generator's weights with all of a model's tensors, named and shaped as in its checkpoint
        files.
        """

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int | Sequence[int] = 0,
        pause: Callable[[], None] | None = None,
        images: Sequence[Sequence["ImageSpan"]] | None = None,
    ) -> list[list[Completion]]:
        """Return `sampling.samples` completions for each prompt.

        All ranks call `pause` together at intervals. It may raise an exception to interrupt generation. `images`
        has each prompt's images. A run passes it only if there are any, so a generator for text may leave it out.
        """

    def prefetch(self, images: Sequence[Sequence["ImageSpan"]]) -> None:  # noqa: B027
        """Start to decode the `images` of a later `generate`. Any thread may call this."""

    def serve(self, requests: RequestQueue | None, pause: Callable[[], None] | None = None) -> None:
        """Answer requests as they arrive, until the queue is closed. Rank 0 passes the queue, and other ranks None.

        `pause` is as in `generate`. This default answers one request at a time; a subclass may batch them.
        """
        from megalign.platform import ranks

        while not ranks.broadcast(requests.closed if requests else None):
            taken = requests.take(timeout=0.1) if requests else []
            for index, request in enumerate(ranks.broadcast([request for request, _ in taken])):
                images = images_argument([request.images])
                (answers,) = self.generate([request.prompt], request.sampling, request.seed, pause, **images)
                if taken:
                    with suppress(InvalidStateError):
                        taken[index][1].set_result(answers)
            if pause:
                pause()

    def release(self) -> None:  # noqa: B027
        """Free any memory that training could use. `refit` must be called before the next `generate`."""


class FixedWeightsGenerator(Generator):
    """A generator for a model that is not being trained. It loads the weights once, and keeps them."""

    def __init__(self, generator: Generator, weights: Iterable[tuple[str, "Tensor"]]) -> None:
        self.generator = generator
        generator.refit(weights)

    def refit(self, weights: Iterable[tuple[str, "Tensor"]]) -> None:
        """Do nothing, because the weights never change."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int | Sequence[int] = 0,
        pause: Callable[[], None] | None = None,
        images: Sequence[Sequence["ImageSpan"]] | None = None,
    ) -> list[list[Completion]]:
        return self.generator.generate(prompts, sampling, seed, pause, **images_argument(images or ()))

    def serve(self, requests: RequestQueue | None, pause: Callable[[], None] | None = None) -> None:
        self.generator.serve(requests, pause)
