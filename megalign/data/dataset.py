"""Build a run's training and evaluation datasets from its `data` settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from megalign.data.cache import load_or_tokenise
from megalign.data.groups import NO_STOP_TOKEN, UNUSABLE, RowEncoder
from megalign.data.images.rows import NO_IMAGE, UNUSED_MEDIA
from megalign.data.order import BatchOrder
from megalign.data.prompts import Prompt
from megalign.data.readers.sources import INLINE_PATH, InlineSource, find_source
from megalign.data.sample import Group
from megalign.data.settings import MixPart
from megalign.data.store import RowCounts, TokenStore
from megalign.errors import UserError

GROUPS_PER_BLOCK = 2**16


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Group]):
    """A sequence of groups, each of which is read from a memory-mapped token store when it is indexed."""

    path: str
    """The name of the source, or those of a mix joined by `+`, for messages."""
    stores: list[TokenStore]
    indices: list[NDArray[np.int64]]
    """For each store, the indices of its groups that belong to this dataset, `[groups]`."""
    weights: list[float] | None = None
    """The weight of each store in a weighted mix."""
    reports_drops: bool = True
    """Whether to report dropped rows. A held-out fraction does not, since the training set has reported them."""

    def __len__(self) -> int:
        return sum(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> list[Group]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        store, index_in_store, row_number = self._locate(range(len(self))[index])
        group = store.group(index_in_store)
        if isinstance(group[0], Prompt):
            vars(group[0])["row_number"] = row_number
        return group

    @cached_property
    def sizes(self) -> list[int]:
        """The number of groups that each store contributes."""
        return list(map(len, self.indices))

    @cached_property
    def counts(self) -> RowCounts:
        """The row counts of the whole sources, including any rows that were held out from this dataset."""
        counts = RowCounts()
        for store in self.stores:
            counts.add(store.counts)
        return counts

    def rows(self) -> Iterator[int]:
        """Yield each group's row number, which counts from 0 through all the files and skips blank lines."""
        offset = 0
        for store, indices in zip(self.stores, self.indices, strict=True):
            yield from map(int, store.columns["rows"][indices] + offset)
            offset += store.counts.rows

    def origin(self, index: int) -> tuple[int, str | None]:
        """Return the row number of a group of given answers, as `rows` counts it, and that row's `data_source`."""
        store, index_in_store, row_number = self._locate(index)
        return row_number, store.data_source(index_in_store)

    def lengths(self) -> NDArray[np.int64]:
        """Return the number of tokens in each sample's longest branch, `[samples]`."""
        return np.concatenate([store.columns["lengths"][samples] for store, samples in self._sample_indices()])

    @property
    def has_images(self) -> bool:
        """Whether any sample of the whole sources has an image."""
        return self.counts.images > 0

    def largest(self) -> Group:
        """Return the group with the most tokens."""
        tokens = [
            _lengths_at(store.columns["sample_starts"][store.columns["group_starts"]], indices)
            for store, indices in zip(self.stores, self.indices, strict=True)
        ]
        return self[int(np.concatenate(tokens).argmax())]

    def order(self, batch_size: int, shuffle: bool, seed: int) -> BatchOrder:
        mix = tuple(zip(self.sizes, self.weights, strict=True)) if self.weights else ()
        return BatchOrder(len(self), batch_size, shuffle, seed, mix)

    def evenly_spaced(self, count: int) -> list[Group]:
        """Return up to `count` groups, evenly spaced through the dataset."""
        count = min(count, len(self))
        return [self[index * len(self) // count] for index in range(count)]

    def select(self, kept: NDArray[np.bool_]) -> "Dataset":
        """Return a dataset of the groups at which `kept`, `[groups]`, is true."""
        parts = np.split(kept, np.cumsum(self.sizes)[:-1])
        return replace(self, indices=[indices[part] for indices, part in zip(self.indices, parts, strict=True)])

    def fingerprint(self) -> str:
        """Return a hash of the samples, which checkpoints store to detect that the data has changed.

        It covers tokens and not file bytes, so saving a file in another format keeps it, and another chat template
        changes it.
        """
        digest = sha256()
        for store, samples in self._sample_indices():
            digest.update(store.columns["digests"][samples].tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        """Return one line that gives the number of rows, their formats, and what was dropped or left out."""
        kept = f"{len(self):,} rows of {self.path} ({', '.join(sorted(self.counts.formats))})"
        images = [f"{self.counts.images:,} with images"] if self.has_images else []
        return ", ".join([kept, *(images + _describe_counts(self.counts) if self.reports_drops else [])])

    def warnings(self) -> list[str]:
        """Return a line, with a count and an example, for each kind of content that the chat template leaves out."""
        lines = []
        for name, count in self.counts.omitted.items() if self.reports_drops else ():
            problem = f"the chat template leaves out {name}"
            if name == NO_STOP_TOKEN:
                problem = "a scored turn has no stop token, so the model will not learn to stop there"
            elif name == NO_IMAGE:
                problem = "<image> stays text, because there is no image (data.columns.images names their column)"
            elif name == UNUSED_MEDIA:
                problem = f"{name} is ignored, and the model gets only the text (see docs/images.md#bad-input)"
            rows = "1 row" if count == 1 else f"{count:,} rows"
            lines.append(f"warning: in {rows}, {problem}: first at {self.counts.examples[name]}")
        return lines

    def _locate(self, index: int) -> tuple[TokenStore, int, int]:
        """Return the store that has a group, the group's index in that store, and its row number."""
        first_row = 0
        for store, indices in zip(self.stores, self.indices, strict=True):
            if index < len(indices):
                return store, int(indices[index]), first_row + int(store.columns["rows"][indices[index]])
            index, first_row = index - len(indices), first_row + store.counts.rows
        raise IndexError(index)

    def _sample_indices(self) -> Iterator[tuple[TokenStore, NDArray[np.int64]]]:
        """Yield each store with the indices of this dataset's samples in it, `[samples]`, a block at a time."""
        for store, indices in zip(self.stores, self.indices, strict=True):
            for start in range(0, len(indices), GROUPS_PER_BLOCK):
                yield store, store.sample_indices(indices[start : start + GROUPS_PER_BLOCK])


def _lengths_at(starts: NDArray[np.int64], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the lengths, `[n]`, of the items at `indices`, `[n]`, given all the offsets `starts`, `[items + 1]`."""
    return starts[indices + 1] - starts[indices]


def _describe_counts(counts: RowCounts) -> list[str]:
    details = {UNUSABLE: f"{UNUSABLE}, such as {counts.examples.get(UNUSABLE)}"}
    dropped = [f"{count:,} dropped ({details.get(reason, reason)})" for reason, count in counts.dropped.items()]
    phrases = {name: f"without {name}" for name in (NO_STOP_TOKEN, NO_IMAGE)}
    phrases[UNUSED_MEDIA] = f"with {UNUSED_MEDIA} that is ignored"
    omitted = [
        f"{count:,} {phrases.get(name, f'with {name} that the chat template leaves out')}"
        for name, count in counts.omitted.items()
    ]
    return dropped + omitted


def load_datasets(row_encoder: RowEncoder, seed: int, path: str | None = None) -> tuple[Dataset, dict[str, Dataset]]:
    """Return the training set, and the evaluation sets keyed by the prefix of their metrics.

    `path` overrides `data.train`. `seed` chooses the held-out rows when `data.eval` is a fraction.
    """
    train = read_dataset(row_encoder, path or row_encoder.settings.train or INLINE_PATH, "train")
    evaluation = row_encoder.settings.eval
    if isinstance(evaluation, float):
        eval_count = max(1, round(evaluation * len(train)))
        if eval_count >= len(train):
            raise UserError(f"data.eval={evaluation} leaves none of the {len(train)} rows to train on")
        is_eval = np.zeros(len(train), bool)
        is_eval[np.random.default_rng(seed).permutation(len(train))[:eval_count]] = True
        return train.select(~is_eval), {"eval": replace(train.select(is_eval), reports_drops=False)}
    return train, read_evaluation_sets(row_encoder)


def read_evaluation_sets(row_encoder: RowEncoder) -> dict[str, Dataset]:
    """Return the sources that `data.eval` names, keyed by the prefix of their metrics."""
    evaluation = row_encoder.settings.eval
    if isinstance(evaluation, dict):
        return {f"eval/{name}": read_dataset(row_encoder, path) for name, path in evaluation.items()}
    return {"eval": read_dataset(row_encoder, evaluation)} if isinstance(evaluation, str) else {}


def read_dataset(row_encoder: RowEncoder, source: str | list[MixPart], default_split: str | None = None) -> Dataset:
    """Return the dataset of one source or of a mix. Refuse a source that has no usable row."""
    parts = [MixPart(path=source)] if isinstance(source, str) else source
    stores = []
    for part in parts:
        inline = row_encoder.settings.model_dump(mode="json")["prompts"] if part.path == INLINE_PATH else None
        row_source = InlineSource(inline) if inline else find_source(part.path, default_split)
        store = load_or_tokenise(row_source, row_encoder)
        stores.append(store)
        if not len(store):
            raise UserError(
                f"{part.path} has no usable row: {', '.join(_describe_counts(store.counts)) or 'it is empty'}"
            )
    indices = [np.arange(len(store)) for store in stores]
    weights = [part.weight for part in parts if part.weight]
    return Dataset(" + ".join(part.path for part in parts), stores, indices, weights or None)
