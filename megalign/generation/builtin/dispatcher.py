"""Rank 0's part in serving requests: choose a rank for each, and give its answers to whoever waits for them."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from megalign.errors import UserError
from megalign.generation.generator import Completion, Request, RequestQueue

IDLE_SECONDS = 0.1
"""How long rank 0 waits for a request before the ranks meet again."""
BLOCK_TOKENS = 16
MAX_BLOCKS = 2**20
LOAD_SLACK = 4

type AnswerKey = tuple[int, int]
"""The number of a request, and the sample number of one of its answers."""


class PrefixRouter:
    """A record of which ranks have computed which prefixes, as hashes of whole blocks of `Request.cache_keys`.

    It only guides the choice of a rank, so an entry that is out of date costs time and nothing else.
    """

    def __init__(self) -> None:
        self._ranks: dict[int, tuple[int, ...]] = {}

    def clear(self) -> None:
        self._ranks.clear()

    def record(self, tokens: Sequence[Hashable], rank: int) -> None:
        if len(self._ranks) > MAX_BLOCKS:
            self.clear()
        for prefix in _prefix_hashes(tokens):
            if rank not in (known := self._ranks.get(prefix, ())):
                self._ranks[prefix] = (*known, rank)

    def choose(self, prompt: Sequence[Hashable], loads: Sequence[int]) -> int:
        """Return the rank with the longest prefix of `prompt`, and among equals the one with the fewest open answers.

        A rank with far more answers than the least busy one is passed over, since a common system prompt would
        otherwise draw every request to one rank.
        """
        blocks = [0] * len(loads)
        for prefix in itertools.takewhile(self._ranks.__contains__, _prefix_hashes(prompt)):
            for rank in self._ranks[prefix]:
                blocks[rank] += 1
        limit = 2 * min(loads) + LOAD_SLACK
        return min(range(len(loads)), key=lambda rank: (loads[rank] > limit, -blocks[rank], loads[rank]))


def _prefix_hashes(tokens: Sequence[Hashable]) -> Iterator[int]:
    prefix = 0
    for block in itertools.batched(tokens, BLOCK_TOKENS):
        if len(block) == BLOCK_TOKENS:
            yield (prefix := hash((prefix, block)))


@dataclass(frozen=True)
class Assignments:
    """What rank 0 tells the ranks before a round of forward passes."""

    added: list[tuple[int, int, Request]]
    """The rank, the number and the content of each new request."""
    cancelled: list[AnswerKey]


@dataclass(frozen=True)
class _OpenRequest:
    request: Request
    future: Future[list[Completion]]
    rank: int
    answers: dict[int, Completion] = field(default_factory=dict)


class Dispatcher:
    """The requests that have been taken from a queue, and have not been answered yet."""

    def __init__(self, queue: RequestQueue, ranks: int, check: Callable[[Request], None], router: PrefixRouter) -> None:
        """`check` raises `UserError` for a request that cannot be answered."""
        self._queue, self._router, self._check = queue, router, check
        self._open: dict[int, _OpenRequest] = {}
        self._numbers = itertools.count()
        self._loads = [0] * ranks

    def next_assignments(self) -> Assignments | None:
        """Return what has changed since the last call, or None if the queue is closed."""
        taken = self._queue.take(0 if self._open else IDLE_SECONDS)
        added = self._assign([(request, future) for request, future in taken if self._accept(request, future)])
        cancelled = []
        for number in [number for number, each in self._open.items() if each.future.cancelled()]:
            cancelled += [(number, sample) for sample in range(self._forget(number).request.sampling.samples)]
        return None if self._queue.closed else Assignments(added, cancelled)

    def deliver(self, finished: dict[AnswerKey, Completion]) -> None:
        for (number, sample), completion in finished.items():
            entry = self._open[number]
            entry.answers[sample] = completion
            if len(self._loads) > 1:
                self._router.record([*entry.request.cache_keys(), *completion.tokens], entry.rank)
            if len(entry.answers) == entry.request.sampling.samples:
                self._forget(number)
                with suppress(InvalidStateError):
                    entry.future.set_result([entry.answers[index] for index in range(len(entry.answers))])

    def close(self) -> None:
        """Close the queue, and cancel every request that has not been answered."""
        self._queue.close()
        for entry in self._open.values():
            entry.future.cancel()

    def _accept(self, request: Request, future: Future[list[Completion]]) -> bool:
        try:
            self._check(request)
        except UserError as error:
            with suppress(InvalidStateError):
                future.set_exception(error)
            return False
        return True

    def _assign(self, taken: list[tuple[Request, Future[list[Completion]]]]) -> list[tuple[int, int, Request]]:
        answers = sum(self._loads) + sum(request.sampling.samples for request, _ in taken)
        even_share = math.ceil(answers / len(self._loads))
        added: list[tuple[int, int, Request]] = []
        ranks_by_prompt: dict[tuple[Hashable, ...], int] = {}
        for request, future in taken:
            # Requests with one prompt, such as the first turns of a group's episodes, share a rank while it has room.
            rank = ranks_by_prompt.get(prompt := tuple(request.cache_keys()))
            if rank is None or self._loads[rank] >= even_share:
                rank = ranks_by_prompt[prompt] = self._router.choose(prompt, self._loads)
            number = next(self._numbers)
            self._open[number] = _OpenRequest(request, future, rank)
            self._loads[rank] += request.sampling.samples
            added.append((rank, number, request))
        return added

    def _forget(self, number: int) -> _OpenRequest:
        entry = self._open.pop(number)
        self._loads[entry.rank] -= entry.request.sampling.samples
        return entry
