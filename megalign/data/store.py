"""Store tokenised groups in flat files, which every process memory-maps instead of loading."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megalign.data.groups import EncodedRow
from megalign.data.images.image import ImageSpan
from megalign.data.images.parts import DIGEST_KEY, image_part, map_images, part_image
from megalign.data.images.store_files import EMBEDDED_FILE, STAMPS_FILE, file_stamp
from megalign.data.location import RowLocation
from megalign.data.prompts import Prompt
from megalign.data.sample import Group, Sample, flatten_groups

INDEX_FILE = "index.json"
COLUMNS: dict[str, Any] = {
    "tokens": np.int32,
    "mask": np.bool_,
    "sample_starts": np.int64,
    "lengths": np.int64,
    "digests": "V16",
    "group_starts": np.int64,
    "rows": np.int64,
    "extras": np.uint8,
    "extra_starts": np.int64,
}
"""The files of a store, with their data types.

`tokens` and `mask` have one item per token. `digests` and `lengths` have one per sample: its hash, and the length of
its longest branch. `rows` has one per group: its row number.
`extras` is each group's JSON, concatenated. A `*_starts` column holds the offset at which each sample (in `tokens`),
group (in samples) or JSON text (in `extras`) begins, followed by the offset at which the last one ends.
"""
FILES = (*COLUMNS, EMBEDDED_FILE, STAMPS_FILE)


@dataclass
class RowCounts:
    """Statistics of the rows that were read, for the run's first lines and for `megalign inspect`."""

    rows: int = 0
    images: int = 0
    """The number of kept rows that have images."""
    formats: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of dropped groups, by reason."""
    omitted: Counter[str] = field(default_factory=Counter)
    """The number of rows from which the chat template leaves something out, by what it leaves out."""
    examples: dict[str, str] = field(default_factory=dict)
    """The location of the first row for each key of `dropped` and `omitted`."""

    def add(self, other: "RowCounts") -> None:
        for name in ("rows", "images", "formats", "dropped", "omitted"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.examples = other.examples | self.examples


StoreChunk = tuple[RowCounts, dict[str, NDArray[Any]]]
"""The counts and the columns of consecutive rows. Its `*_starts` columns still hold lengths, not offsets."""


def pack_rows(rows: Iterable[tuple[RowLocation, EncodedRow]]) -> StoreChunk:
    """Convert consecutive encoded rows to a chunk, whose row numbers count from 0."""
    row_counts = RowCounts()
    row_numbers = []
    groups: list[Group] = []
    extras: list[bytes] = []
    for location, encoded in rows:
        reasons = [group for group in encoded.groups if isinstance(group, str)]
        kept = [group for group in encoded.groups if not isinstance(group, str)]
        groups += kept
        extras += [_group_extras(group, encoded.data_source) for group in kept]
        row_numbers += [row_counts.rows] * len(kept)
        row_counts.rows += 1
        row_counts.images += any(sample.images for sample in flatten_groups(kept))
        row_counts.formats.update(filter(None, [encoded.format]))
        row_counts.dropped.update(reasons)
        row_counts.omitted.update(encoded.omitted)
        for reason in reasons + encoded.omitted:
            row_counts.examples.setdefault(reason, encoded.error_message or str(location))
    samples = flatten_groups(groups)
    byte_columns = {
        "tokens": b"".join(sample.tokens.tobytes() for sample in samples),
        "mask": b"".join(sample.mask.tobytes() for sample in samples),
        "digests": b"".join(map(_sample_digest, samples)),
        "extras": b"".join(extras),
    }
    integer_columns = {
        "sample_starts": [len(sample.tokens) for sample in samples],
        "lengths": [max(sample.branch_lengths) for sample in samples],
        "group_starts": list(map(len, groups)),
        "extra_starts": list(map(len, extras)),
        "rows": row_numbers,
    }
    columns = {name: np.frombuffer(content, COLUMNS[name]) for name, content in byte_columns.items()}
    return row_counts, columns | {name: np.array(values, np.int64) for name, values in integer_columns.items()}


def _json_values(sample: Sample) -> dict[str, Any]:
    return {name: value.tolist() for name, value in sample.values.items()}


def _group_extras(group: Group, data_source: str | None) -> bytes:
    """Return what a group has besides tokens and masks, as JSON: images, and a prompt's row or values and forks."""
    first = group[0]
    extras: dict[str, Any] = {}
    if any(sample.images for sample in group):
        extras["images"] = [[[image_part(s.image), s.start, s.stop] for s in sample.images] for sample in group]
    if isinstance(first, Prompt):
        with_nulls = None if first.row_with_nulls is first.row else first.row_with_nulls
        extras["prompt"] = [first.chat, first.tools, first.row, astuple(first.location), with_nulls]
    elif data_source:
        extras["data_source"] = data_source
    if any(sample.values or sample.forks for sample in group):
        extras["samples"] = [[_json_values(sample), sample.forks] for sample in group]
    return json.dumps(extras).encode() if extras else b""


def _sample_digest(sample: Sample) -> bytes:
    """Return the hash of a sample and its values. It enters the dataset's fingerprint, so it must stay stable."""
    if not sample.values:
        return sample.digest()
    return blake2b(sample.digest() + json.dumps(_json_values(sample), sort_keys=True).encode(), digest_size=16).digest()


def write_store(folder: Path, chunks: Iterable[StoreChunk]) -> None:
    """Write the chunks' columns to `folder`, followed by an index of the file sizes and the row counts."""
    row_counts = RowCounts()
    ends = {name: 0 for name in COLUMNS if name.endswith("_starts")}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in COLUMNS}
        for name in ends:
            files[name].write(np.int64(0).tobytes())
        for chunk_counts, columns in chunks:
            columns["rows"] += row_counts.rows
            row_counts.add(chunk_counts)
            for name in ends:
                lengths = columns[name]
                columns[name] = ends[name] + lengths.cumsum()
                ends[name] += lengths.sum()
            for name, column in columns.items():
                files[name].write(column.tobytes())
    for name in (EMBEDDED_FILE, STAMPS_FILE):
        (folder / name).touch()
    sizes = {name: (folder / name).stat().st_size for name in FILES}
    (folder / INDEX_FILE).write_text(json.dumps({"sizes": sizes, "counts": vars(row_counts)}))


class TokenStore:
    """The memory-mapped columns of one tokenised source. Pickling sends only the folder's path."""

    def __init__(self, folder: Path) -> None:
        """Open the store in `folder`. Raise `OSError` or `ValueError` if it is incomplete."""
        self.folder = folder
        index = json.loads((folder / INDEX_FILE).read_bytes())
        if index.get("sizes") != {name: (folder / name).stat().st_size for name in FILES}:
            raise ValueError("a file of the token store has changed size since it was written")
        counters = {name: Counter(index["counts"][name]) for name in ("formats", "dropped", "omitted")}
        self.counts = RowCounts(**index["counts"] | counters)
        self.columns: dict[str, NDArray[Any]] = {
            name: np.asarray(np.memmap(folder / name, dtype, "r")) if index["sizes"][name] else np.zeros(0, dtype)
            for name, dtype in COLUMNS.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.folder,)

    def __bool__(self) -> bool:
        """Return True even without groups, because a source with no usable row is still a cache hit."""
        return True

    def __len__(self) -> int:
        return len(self.columns["rows"])

    def group(self, index: int) -> Group:
        columns = self.columns
        first, last = columns["group_starts"][index : index + 2]
        extra = self._extras(index)
        spans = [slice(*columns["sample_starts"][sample : sample + 2]) for sample in range(first, last)]
        images = [
            [ImageSpan(part_image(part), start, stop) for part, start, stop in each]
            for each in extra.get("images") or [()] * len(spans)
        ]
        if "prompt" in extra:
            chat, tools, row, location, with_nulls = extra["prompt"]
            tokens = columns["tokens"][spans[0]].copy()
            return [Prompt.create(tokens, chat, tools, row, RowLocation(*location), with_nulls, images[0])]
        samples = extra.get("samples") or [(None, ())] * len(spans)
        return [
            Sample(columns["tokens"][span].copy(), columns["mask"][span].copy(), values, forks, images=its_images)
            for span, (values, forks), its_images in zip(spans, samples, images, strict=True)
        ]

    def changed_images(self) -> str | None:
        """Return a hash of the image files' present state if any has changed, appeared or gone since it was read."""
        digest, has_changed = blake2b(digest_size=16), False
        with (self.folder / STAMPS_FILE).open("rb") as lines:
            for path, stamp in map(json.loads, lines):
                digest.update(json.dumps(present := file_stamp(path)).encode())
                has_changed |= present != stamp
        return digest.hexdigest() if has_changed else None

    def data_source(self, index: int) -> str | None:
        """Return the `data_source` of the row that a group of given answers came from. A `Prompt` has its own."""
        source: str | None = self._extras(index).get("data_source")
        return source

    def _extras(self, index: int) -> Any:
        start, stop = self.columns["extra_starts"][index : index + 2]
        text = self.columns["extras"][start:stop].tobytes() or b"{}"
        if DIGEST_KEY.encode() not in text:
            return json.loads(text)
        # The path of an embedded image is relative to the store, which has been renamed since it was written.
        embedded = {"path": str(self.folder / EMBEDDED_FILE)}
        return map_images(json.loads(text), lambda part: part | embedded if part.get("path") == EMBEDDED_FILE else part)

    def sample_indices(self, groups: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the indices, `[samples]`, of the samples in `groups`, `[groups]`, in order."""
        starts = self.columns["group_starts"][groups]
        counts = self.columns["group_starts"][groups + 1] - starts
        return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
