"""Partition a step's groups into data-parallel ranks and microbatches. Every rank computes the same partition."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from megalign.data.sample import Group, Sample, flatten_groups, shared_length
from megalign.engine.tree import PrefixTree, build_tree, computed_spans

MIN_SHARED_FRACTION = 0.25
"""A group stays with its neighbour if their common prefix is at least this fraction of its tokens."""
MAX_REPEATED_FRACTION = 0.05
"""A microbatch may grow past its budget until the prefix that the next one would repeat is this fraction of it."""
MIN_MICROBATCHES_TO_REDUCE = 8
"""If a rank has at least this many microbatches, the packer tries to do with one fewer."""
MAX_IMBALANCE = 0.02
"""The fraction by which the ranks' costs may differ in return for one microbatch fewer."""


@dataclass(slots=True)
class _Bundle:
    """Groups that stay in one microbatch, with upper bounds on the tokens and the cost of their prefix tree."""

    groups: list[int] = field(default_factory=list)
    tokens: int = 0
    cost: float = 0.0

    def add(self, other: "_Bundle") -> None:
        self.groups += other.groups
        self.tokens += other.tokens
        self.cost += other.cost


@dataclass(frozen=True)
class Packer:
    """Packs groups into microbatches under a token budget, and balances their cost over the data-parallel ranks."""

    budget: int
    """The tokens in a microbatch. A larger group gets a microbatch of its own."""
    share: bool = True
    attention_cost: float = 0.0
    """The cost of attention for one query-key pair, where the rest of the model costs 1 for each token."""
    ranks: int = 1
    stages: int = 1
    interleaved: bool = False
    """Whether there are virtual stages. They take microbatches in rounds of `stages`, and Megatron's schedule hangs
    unless there are at least two rounds."""
    limit: int = 0
    """A microbatch may grow past the budget, up to this many tokens, to keep groups with a long prefix together."""
    min_saving: float = 0.0
    """Prefixes are shared only if that saves this fraction of a microbatch, as unshared attention can be faster."""

    def pack(self, rank: int, multiple: int, groups: Sequence[Group]) -> tuple[list[list[int]], list[PrefixTree]]:
        """Return the group indices and the prefix tree of each of one rank's microbatches."""
        microbatches = self.partition(groups)[rank]
        # A run of one token repeats the activations of its first, so this padding cannot affect calibration.
        pad_token = int(groups[0][0].tokens[0]) if groups else 0
        trees = []
        for indices in microbatches:
            samples = flatten_groups([groups[index] for index in indices])
            share = self.share and (not self.min_saving or _saving(samples) >= self.min_saving)
            trees.append(build_tree(samples, share, multiple, pad_token))
        return microbatches, trees

    def partition(self, groups: Sequence[Group]) -> list[list[list[int]]]:
        """Return the groups' indices by rank and microbatch. All ranks get as many microbatches, some maybe empty."""
        bundles = self._bundle(groups, sorted(range(len(groups)), key=lambda index: groups[index][0].prefix_key()))
        # Sharing never leaves a rank without work.
        while len(bundles) < min(self.ranks, len(groups)):
            largest = max((bundle for bundle in bundles if len(bundle.groups) > 1), key=lambda bundle: bundle.cost)
            bundles.remove(largest)
            half = len(largest.groups) // 2
            bundles += self._bundle(groups, largest.groups[:half]) + self._bundle(groups, largest.groups[half:])
        bundles_by_rank = _balance(bundles, self.ranks)
        tightest = [self._first_fit(rank_bundles) for rank_bundles in bundles_by_rank]
        max_count = max(map(len, tightest))
        if max_count >= MIN_MICROBATCHES_TO_REDUCE and (tighter := self._fit_into(bundles, max_count - 1)):
            tightest = tighter
            bundles_by_rank = [[bundle for part in rank for bundle in part] for rank in tighter]
        # A pipeline with fewer microbatches than stages never has them all at work.
        count = max(1, *map(len, tightest), min(self.stages, max(map(len, bundles_by_rank))))
        if self.interleaved:
            count = round_up_for_interleaving(count, self.stages)
        partition = []
        for rank_bundles, tight in zip(bundles_by_rank, tightest, strict=True):
            even = _balance(rank_bundles, count)
            fits = all(len(part) == 1 or sum(bundle.tokens for bundle in part) <= self.budget for part in even)
            parts = even if fits else tight + [[]] * (count - len(tight))
            partition.append([sorted(index for bundle in part for index in bundle.groups) for part in parts])
        return partition

    def _cost(self, start: int, stop: int) -> float:
        """Return the cost of a sample's tokens from `start` to `stop`."""
        return stop - start + self.attention_cost * (stop**2 - start**2) / 2

    def _bundle(self, groups: Sequence[Group], order: list[int]) -> list[_Bundle]:
        """Join neighbours in `order` that have a long prefix in common, while they fit a microbatch."""
        bundles: list[_Bundle] = []
        previous = None
        for index in order:
            group = groups[index]
            if len(group) > 1 or group[0].forks:
                first, spans = next(group[0].branches()), computed_spans(group, self.share)
                tokens, cost = sum(stop - start for start, stop in spans), sum(self._cost(*span) for span in spans)
            else:
                first, tokens = group[0], len(group[0].tokens)
                cost = self._cost(0, tokens)
            shared = shared_length(previous, first) if self.share and previous else 0
            previous = first
            room = max(self.budget, min(self.limit, shared / MAX_REPEATED_FRACTION))
            if shared >= MIN_SHARED_FRACTION * tokens and bundles[-1].tokens + tokens - shared <= room:
                bundles[-1].add(_Bundle([index], tokens - shared, cost - self._cost(0, shared)))
            else:
                bundles.append(_Bundle([index], tokens, cost))
        return bundles

    def _fit_into(self, bundles: list[_Bundle], count: int) -> list[list[list[_Bundle]]] | None:
        """Fit the bundles into `count` microbatches for each rank, or return None if they do not fit evenly.

        The longest remaining bundle goes to the rank with the lowest cost that has room for it.
        """
        if sum(min(bundle.tokens, self.budget) for bundle in bundles) > self.ranks * count * self.budget:
            return None
        parts: list[list[list[_Bundle]]] = [[[] for _ in range(count)] for _ in range(self.ranks)]
        room = [[self.budget] * count for _ in range(self.ranks)]
        costs = [0.0] * self.ranks
        # Two heaps hold the ranks: by cost, and by room for those that had too little for an earlier, longer bundle.
        cheapest, too_full = [(0.0, rank) for rank in range(self.ranks)], list[tuple[int, int]]()
        for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
            tokens = min(bundle.tokens, self.budget)
            while too_full and -too_full[0][0] >= tokens:
                _, rank = heapq.heappop(too_full)
                heapq.heappush(cheapest, (costs[rank], rank))
            while cheapest and max(room[cheapest[0][1]]) < tokens:
                _, rank = heapq.heappop(cheapest)
                heapq.heappush(too_full, (-max(room[rank]), rank))
            if not cheapest:
                return None
            _, rank = cheapest[0]
            index = next(index for index, free in enumerate(room[rank]) if free >= tokens)
            parts[rank][index].append(bundle)
            room[rank][index] -= tokens
            costs[rank] += bundle.cost
            heapq.heapreplace(cheapest, (costs[rank], rank))
        return parts if max(costs) <= (1 + MAX_IMBALANCE) * min(costs) else None

    def _first_fit(self, bundles: list[_Bundle]) -> list[list[_Bundle]]:
        """Pack the bundles into few microbatches, by first-fit decreasing."""
        parts: list[list[_Bundle]] = []
        room: list[int] = []
        for bundle in sorted(bundles, key=lambda bundle: -bundle.tokens):
            index = next((index for index, free in enumerate(room) if bundle.tokens <= free), len(parts))
            if index == len(parts):
                parts.append([])
                room.append(self.budget)
            parts[index].append(bundle)
            room[index] -= bundle.tokens
        return parts


def _saving(samples: Sequence[Sample]) -> float:
    """Return the fraction of the samples' tokens that sharing prefixes saves."""
    spans = computed_spans(samples, share=True)
    return sum(shared for shared, _ in spans) / max(1, sum(length for _, length in spans))


def round_up_for_interleaving(microbatches: int, stages: int) -> int:
    """Round a number of microbatches up to a multiple of `stages`, and to at least two rounds."""
    return stages * max(2, -(-microbatches // stages))


def _balance(bundles: list[_Bundle], count: int) -> list[list[_Bundle]]:
    """Split the bundles into `count` parts of near-equal cost: the costliest one left goes to the cheapest part."""
    parts: list[list[_Bundle]] = [[] for _ in range(count)]
    costs = [(0.0, index) for index in range(count)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        cost, index = costs[0]
        parts[index].append(bundle)
        heapq.heapreplace(costs, (cost + bundle.cost, index))
    return parts


CACHED_STEPS = 2
"""The number of packed steps that are cached: the current one and the next."""


class PackingCache[T]:
    """Holds packings that were made ahead of time.

    Groups are told apart by the identity of their arrays, which `Sample.with_values` keeps.
    """

    def __init__(self, pack: Callable[[Sequence[Group]], T]) -> None:
        self.pack = pack
        self.entries = deque[tuple[object, Sequence[Group], T]](maxlen=CACHED_STEPS)

    def prefetch(self, groups: Sequence[Group]) -> T:
        """Pack the groups, and cache and return the result. Any thread may call this."""
        # The entry holds the groups, so that no other array can take the identity of one of theirs.
        self.entries.append((_key(groups), groups, packed := self.pack(groups)))
        return packed

    def find(self, groups: Sequence[Group]) -> T | None:
        """Return the packing of these groups, if it is cached."""
        key = _key(groups)
        return next((packed for known, _, packed in self.entries.copy() if known == key), None)


def _key(groups: Sequence[Group]) -> object:
    # One flat list is quicker to build and to compare than a tuple for each sample.
    key: list[object] = list(map(len, groups))
    for sample in flatten_groups(groups):
        key += id(sample.tokens), id(sample.mask), id(sample.experts), sample.forks, sample.images
    return key
