"""Cache the reference model's log-probs, so that they are computed only once for each sample."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megalign.data.sample import Group, flatten_groups
from megalign.recipes.logprob_store import LogprobStore
from megalign.recipes.recipe import Recipe, RecipeModel

PREFETCHED_STEPS = 2
"""The current step and the next."""


class ReferenceBatch:
    """A copy of some groups, whose `reference_logprobs` are views of one array that is filled in later.

    So the work for each sample can be done ahead on a thread, and the step itself only has to fill that array.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.source = [list(group) for group in groups]
        samples = flatten_groups(groups)
        self.digests = [sample.digest() for sample in samples]
        self.lengths = np.array([sample.scored for sample in samples], np.int64)
        self.logprobs = np.full(self.lengths.sum(), np.nan, np.float32)
        self.rows = np.split(self.logprobs, self.lengths.cumsum())[:-1]
        rows = iter(self.rows)
        self.groups: list[Group] = [
            [sample.with_values(reference_logprobs=next(rows)) for sample in group] for group in groups
        ]
        self.is_known = np.zeros(len(samples), np.bool_)
        self.cached_since: set[bytes] = set()
        """The digests that other batches have added to the cache, perhaps after this one read it."""
        first_index: dict[bytes, int] = {}
        firsts = [first_index.setdefault(digest, index) for index, digest in enumerate(self.digests)]
        self.duplicates = [(index, first) for index, first in enumerate(firsts) if index != first]

    def read(self, cache: LogprobStore, digests: Collection[bytes]) -> None:
        """Fill in the log-probs of those of these samples that the cache has."""
        if digests and (found := cache.get(digests)):
            for index, digest in enumerate(self.digests):
                if digest in found:
                    self.rows[index][:], self.is_known[index] = found[digest], True

    def compute(self, model: RecipeModel) -> dict[bytes, NDArray[np.float32]]:
        """Run the reference on each group that lacks some log-probs. Fill those in, and return them by digest."""
        is_missing = ~self.is_known
        if is_missing.all():
            self.logprobs[:] = model.logprobs(self.source, weights="reference").numpy()
        else:
            sizes = list(map(len, self.source))
            group_of_sample = np.repeat(np.arange(len(sizes)), sizes)
            uncached = np.unique(group_of_sample[is_missing])
            computed = model.logprobs([self.source[index] for index in uncached], weights="reference").numpy()
            was_run = np.isin(group_of_sample, uncached)
            is_needed = is_missing[was_run].repeat(self.lengths[was_run])
            self.logprobs[is_missing.repeat(self.lengths)] = computed[is_needed]
        # Equal samples in different microbatches could differ in their last bits, and the cache has room for one.
        for index, first in self.duplicates:
            self.rows[index][:] = self.rows[first]
        self.is_known[:] = True
        return dict(compress(zip(self.digests, self.rows, strict=True), is_missing.tolist()))


class CachedReferenceRecipe(Recipe):
    """A recipe that caches the reference log-probs on disk. A subclass calls `with_reference` in its `prepare`.

    Even a run of one epoch fills the cache, because it may be extended or forked. Log-probs that are recomputed in a
    different batch could differ in their last bits, and then that run would not be identical to an uninterrupted one.
    """

    @cached_property
    def reference_cache(self) -> LogprobStore:
        """The run's cache, or a temporary one for a recipe that is used outside a training run."""
        return (self.resources.reference_cache if hasattr(self, "resources") else None) or LogprobStore()

    @cached_property
    def _prefetched(self) -> deque[ReferenceBatch]:
        return deque(maxlen=PREFETCHED_STEPS)

    def prefetch(self, rows: Sequence[Group]) -> None:
        if self.requirements(self.settings).reference:
            # The batch is listed before it reads the cache, so that it hears of whatever that read comes too early for.
            self._prefetched.append(batch := ReferenceBatch(rows))
            batch.read(self.reference_cache, batch.digests)

    def with_reference(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with `reference_logprobs` on each sample, unless these settings use no reference."""
        if not self.requirements(self.settings).reference:
            return list(groups)
        cache = self.reference_cache
        if batch := next((each for each in self._prefetched.copy() if each.source == groups), None):
            batch.read(cache, batch.cached_since.intersection(batch.digests))
        else:
            batch = ReferenceBatch(groups)
            batch.read(cache, batch.digests)
        cache.share(batch.is_known, batch.logprobs)
        if not batch.is_known.all():
            cache.add(computed := batch.compute(self.model))
            for other in self._prefetched.copy():
                if other is not batch:
                    other.cached_since.update(computed)
        return list(batch.groups)

    def state(self) -> dict[str, NDArray[Any]]:
        # A run that resumes from this checkpoint has to find the log-probs of all the steps before it.
        self.reference_cache.flush()
        return super().state()

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        """Move the log-probs that an earlier release kept in its checkpoints into the cache."""
        if "reference.logprobs" in state:
            *rows, _ = np.split(state["reference.logprobs"], state["reference.lengths"].cumsum())
            digests = [digest.tobytes() for digest in state["reference.digests"]]
            self.reference_cache.add(dict(zip(digests, rows, strict=True)))
