"""Resolve a name in `data.train` or `data.eval` to a source of rows: files, or a split that `datasets` loads."""

import glob
import hashlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4

from megalign.data.location import RowLocation, Rows, StoreImage
from megalign.data.readers.files import SUFFIXES, arrow_batch_rows, arrow_rows, data_suffix, read_rows, reading_file
from megalign.data.readers.gym_tasks import PREFIX, GymSource
from megalign.errors import UserError, first_line

INLINE_PATH = "data.prompts"
"""The name that stands in for a path when the rows are typed into the settings."""
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SPLIT_COLON = re.compile(r":(?![^\[]*\])")
"""A colon that separates the parts of `NAME:SUBSET:SPLIT`, as opposed to one in a slice such as `[:10]`."""
EVAL_FILE_NAME = re.compile(r"(?<![a-z])(test|eval|val|valid|validation|dev)(?![a-z])")


class RowSource(Protocol):
    """Anything that rows are read from."""

    def identity(self) -> object:
        """Return a JSON value that changes whenever the rows do. It is part of the cache key."""

    def rows(self, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
        """Yield the rows. `store_image` gives the value that replaces each image in a binary column."""


@dataclass(frozen=True)
class FileSource:
    """Local files, which are read one after another."""

    paths: list[str]

    def identity(self) -> object:
        return [(path, _file_digest(path)) for path in self.paths]

    def rows(self, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
        for path in self.paths:
            yield from read_rows(path, field_names, store_image)


@dataclass(frozen=True)
class SplitSource:
    """One split of a Hugging Face dataset."""

    name: str
    dataset: Any

    def identity(self) -> object:
        return self.name, self.dataset._fingerprint  # noqa: SLF001

    def rows(self, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
        batches = self.dataset.with_format("arrow").iter(arrow_batch_rows(self.dataset.data.schema))
        return arrow_rows(batches, self.name, store_image)


@dataclass(frozen=True)
class InlineSource:
    """The rows of `data.prompts`. A text stands for a row that has only a prompt."""

    items: list[Any]

    def identity(self) -> object:
        return self.items

    def rows(self, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
        for number, row in enumerate(self.items, 1):
            yield RowLocation(INLINE_PATH, number, "item"), {"prompt": row} if isinstance(row, str) else row


def find_source(name: str, default_split: str | None) -> RowSource:
    """Return the source that `name` refers to: a file, a folder, a glob pattern, a dataset or a generated task.

    `default_split` is used for a dataset whose name gives no split.
    """
    if name.startswith(PREFIX):
        return GymSource.parse(name, default_split)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (`Path`'s raises for a name such as ~old.csv)
    base, *parts = SPLIT_COLON.split(str(path))
    if os.path.exists(path):  # noqa: PTH110 (`Path`'s raises for a name that is too long)
        if not path.is_dir():
            return FileSource([name])
        if not _is_saved_dataset(path):
            return FileSource(_files_in_folder(path))
        base, parts = str(path), []
    elif not (os.path.isdir(base) or (HUB_NAME.fullmatch(base) and data_suffix(base) not in SUFFIXES)):  # noqa: PTH112
        matches = _matching_files(path)
        if not matches and glob.has_magic(name):
            raise UserError(f"no file matches {name}")
        return FileSource(sorted(matches, key=_natural_sort_key) or [name])
    return _from_datasets(name, base, parts, default_split)


def _matching_files(pattern: Path) -> list[str]:
    """Return the files that match a glob pattern, in which brackets may also be part of a name, as in `data [v2]/*`.

    The folders at the pattern's start that exist are taken literally. If nothing matches, the search is repeated
    with every bracket taken literally too.
    """
    folder = next((each for each in pattern.parents if os.path.isdir(each)), Path())  # noqa: PTH112
    rest = str(pattern.relative_to(folder))
    for candidate in (rest, rest.replace("[", "[[]")):
        paths = [folder / match for match in glob.glob(candidate, root_dir=folder, recursive=True)]  # noqa: PTH207
        if matches := [str(path) for path in paths if path.is_file()]:
            return matches
    return []


def _file_digest(path: str) -> str:
    """Return the SHA-256 of a file. A pipe can be read only once, so it gets a random digest that matches no entry."""
    with reading_file(path):
        if Path(path).expanduser().is_fifo():
            return uuid4().hex
        with Path(path).expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _natural_sort_key(path: str) -> list[tuple[str, int]]:
    """Return a key that sorts `part-2` before `part-10`."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d{0,18})", path)]


def _files_in_folder(folder: Path) -> list[str]:
    """Return a folder's data files in natural order. Refuse a folder that mixes training and evaluation files."""
    with reading_file(str(folder)):
        names = [path.name for path in folder.iterdir() if data_suffix(path.name) in SUFFIXES and not path.is_dir()]
    names = sorted((name for name in names if not name.startswith((".", "~$"))), key=_natural_sort_key)
    if not names:
        raise UserError(f"{folder} has no {', '.join(SUFFIXES)} file; to read its subfolders, give {folder}:SPLIT")
    eval_names = [name for name in names if EVAL_FILE_NAME.search(name.lower())]
    train_names = [name for name in names if "train" in name.lower() and name not in eval_names]
    if eval_names and train_names:
        raise UserError(
            f"{folder} holds both {train_names[0]} and {eval_names[0]}: name a file, a pattern, or {folder}:SPLIT"
        )
    return [str(folder / name) for name in names]


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `folder` was written by `save_to_disk` of `datasets`."""
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _from_datasets(name: str, base: str, parts: list[str], default_split: str | None) -> RowSource:
    """Resolve the dataset `base` through `datasets`. `parts` is `[subset, split]`, `[split]` or empty."""
    import datasets

    *subset, split = parts or [default_split or ""]
    is_single_split = (Path(base) / "state.json").is_file()
    if subset[1:] or not (split or is_single_split):
        raise UserError(f"{name} is no file; give a dataset as NAME:SPLIT or NAME:SUBSET:SPLIT")
    datasets.disable_progress_bars()
    try:
        if not _is_saved_dataset(Path(base)):
            # `datasets` guesses types, and would read 007 as 7. So local files go through our own readers.
            data_files = datasets.load_dataset_builder(base, *subset).config.data_files if Path(base).is_dir() else {}
            if (files := data_files.get(split)) and all(data_suffix(file) in SUFFIXES for file in files):
                return FileSource(list(files))
            return SplitSource(name, datasets.load_dataset(base, *subset, split=split))
        saved = datasets.load_from_disk(base)
    except Exception as error:
        raise UserError(f"{name} is no file, and cannot be loaded as a dataset: {first_line(error)}") from error
    if not is_single_split and split not in saved:
        raise UserError(f"{base} has no split {split}, only {', '.join(saved)}")
    return SplitSource(name, saved if is_single_split else saved[split])
