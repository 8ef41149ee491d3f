"""From the `data` settings to the groups that a run trains and evaluates on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from megalign.data.chat import ChatEncoder
from megalign.data.files import Place
from megalign.data.records import Record, read_records
from megalign.data.sample import Group, Sample, samples_of
from megalign.data.settings import Data
from megalign.errors import UserError

INLINE = "data.prompts"
"""Stands for a path where the rows are in the settings."""


@dataclass(frozen=True)
class Dataset:
    path: str
    formats: list[str]
    rows: list[int]
    """Of each group, its row in the file: from 0, and not counting blank lines."""
    groups: list[Group]
    dropped: Counter[str]
    """Rows left out, by reason."""

    def take(self, indices: list[int]) -> "Dataset":
        return replace(self, rows=[self.rows[i] for i in indices], groups=[self.groups[i] for i in indices])

    def fingerprint(self) -> str:
        """Of the tokens, so a file that was only saved again keeps it, and another chat template changes it."""
        return sha256(b"".join(sample.digest() for sample in samples_of(self.groups))).hexdigest()

    def summary(self) -> str:
        kept = f"{len(self.groups):,} rows of {self.path} ({', '.join(self.formats)})"
        return ", ".join([kept, *_reasons(self.dropped)])


def _reasons(dropped: Counter[str]) -> list[str]:
    return [f"{count:,} dropped ({reason})" for reason, count in dropped.items()]


@dataclass(frozen=True)
class Loader:
    settings: Data
    encoder: ChatEncoder
    pairs: bool
    """Whether the method trains on preference pairs, or on single answers."""
    max_length: int
    vocabulary: int

    def load(self, seed: int, path: str | None = None) -> tuple[Dataset, dict[str, Dataset]]:
        """The training set (`path` outranks the settings), and the evaluation sets by the prefix of their metrics."""
        train, wanted = self.read(path or self.settings.train or INLINE), self.settings.eval
        if isinstance(wanted, float):
            held = max(1, round(wanted * len(train.groups)))
            if held >= len(train.groups):
                raise UserError(f"data.eval={wanted} leaves none of the {len(train.groups)} rows to train on")
            order = np.random.default_rng(seed).permutation(len(train.groups)).tolist()
            held_out = replace(train.take(sorted(order[:held])), dropped=Counter())
            return train.take(sorted(order[held:])), {"eval": held_out}
        if isinstance(wanted, str):
            return train, {"eval": self.read(wanted)}
        return train, {f"eval/{name}": self.read(path) for name, path in (wanted or {}).items()}

    def read(self, path: str) -> Dataset:
        formats, rows, groups, dropped = set(), [], list[Group](), Counter[str]()
        for row, (format, group) in enumerate(self._groups(path)):
            formats.add(format)
            if isinstance(group, str):
                dropped[group] += 1
            else:
                rows.append(row)
                groups.append(group)
        if not groups:
            raise UserError(f"{path} has no usable row: {', '.join(_reasons(dropped)) or 'it is empty'}")
        return Dataset(path, sorted(formats), rows, groups, dropped)

    def _groups(self, path: str) -> Iterator[tuple[str, Group | str]]:
        """Each row's format, and its group or the reason to drop it."""
        for record in read_records(path, self.settings.format):
            yield record.format, self._fit(self._encode(record))

    def _check_ids(self, samples: Group, place: Place) -> None:
        if (token := max(sample.tokens.max() for sample in samples)) >= self.vocabulary:
            raise place.error(f"the tokenizer gives id {token}, but the model has {self.vocabulary} tokens")

    def _encode(self, record: Record) -> list[Sample]:
        if self.pairs != (record.format == "preference"):
            needed = "a chosen and a rejected answer" if self.pairs else "one answer"
            raise record.place.error(f"this method needs {needed} a row, but the row is in the {record.format} format")
        try:
            samples = [self.encoder.encode(record.prompt, answer, record.tools) for answer in record.answers]
        except ValueError as error:
            raise record.place.error(error) from error
        self._check_ids(samples, record.place)
        return samples

    def _fit(self, samples: list[Sample]) -> list[Sample] | str:
        """The group within the length limit, or the reason to drop it."""
        limit = self.max_length
        if not all(sample.scored for sample in samples):
            return "nothing to score"
        if any(len(sample.tokens) > limit for sample in samples):
            if self.settings.overlong == "drop":
                return f"longer than data.max_length={limit}"
            samples = [Sample(sample.tokens[:limit], sample.mask[:limit]) for sample in samples]
            if not all(sample.scored for sample in samples):
                return f"the prompt fills data.max_length={limit}"
        if self.pairs and np.array_equal(samples[0].tokens, samples[1].tokens):
            return "identical answers"
        return samples
