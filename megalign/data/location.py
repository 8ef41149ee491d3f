"""The location of a row in its file, and the limits on a row's size and depth."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megalign.errors import UserError

MAX_ROW_CHARACTERS = 2**24
MAX_DEPTH = 100
SURROGATE = re.compile("[\ud800-\udfff]")

Row = dict[str, Any]


class BadRowError(UserError):
    """An error in a single row. A reader that can continue with the next row yields this instead of raising it."""


Rows = Iterator[tuple["RowLocation", Row | BadRowError]]
"""What every reader yields: each row, or its error, with its location."""
StoreImage = Callable[[bytes], Any]
"""A function that stores an encoded image, and returns the JSON value that refers to it."""


@dataclass(frozen=True)
class RowLocation:
    """The file and line that a row came from, for error messages."""

    path: str
    line: int
    unit: str = "line"
    """What `line` counts: `line` in text, `row` in Parquet or a dataset, and `item` in `data.prompts`."""
    item: int | None = None
    """The row's number from 1, which is given where one line may hold several rows."""

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.line}" + (f" (item {self.item})" if self.item else "")

    def error(self, problem: object) -> BadRowError:
        """Return an error whose message begins with this location."""
        return BadRowError(f"{self}: {problem}")

    def check_size(self, characters: int) -> None:
        """Refuse a row that is too large. The error is not a `BadRowError`, so the row cannot be skipped."""
        if characters > MAX_ROW_CHARACTERS:
            raise UserError(f"{self}: a row may have at most {MAX_ROW_CHARACTERS:,} characters")

    def check_text(self, text: str) -> None:
        """Refuse text that is too large, or that holds bytes which could not be decoded."""
        self.check_size(len(text))
        if not text.isascii() and SURROGATE.search(text):
            raise self.error("this is not UTF-8 text; save the file as UTF-8")

    def depth_error(self) -> BadRowError:
        return self.error(f"the row is nested too deeply: at most {MAX_DEPTH} levels")


def is_too_deep(value: Any) -> bool:
    """Return whether a list or dict is nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
        if not level:
            return False
    return True


class RowWithoutNulls(dict[str, Any]):
    """A row of a table from which the nulls have been left out."""

    with_nulls: Row
    """The row as the table has it, which is how verl and TRL give it to a reward."""
