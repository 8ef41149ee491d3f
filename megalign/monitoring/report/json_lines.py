"""Read a JSON Lines file whose last line may be incomplete, because a run is writing it or was killed."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from megalign.errors import UserError, as_user_error

MAX_MAGNITUDE = 1e300
"""The magnitude beyond which a number counts as infinite, so that sums and ranges cannot overflow."""


def reporting_read_errors(path: Path) -> AbstractContextManager[None]:
    """Turn a failure to read `path` into a `UserError`."""
    return as_user_error(f"read {path}")


def count_lines(path: Path) -> int:
    return sum(1 for _ in _lines(path))


def _lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines, whichever kind of line break it has. They stay bytes, so that a bad byte has a line."""
    with reporting_read_errors(path), path.open(encoding="utf-8", errors="surrogateescape") as file:
        yield from (line.encode(errors="surrogateescape") for line in file)


def read_lines[T](path: Path, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Yield `parse(line)` for each line. A `ValueError` from `parse` is reported with the file and line number."""
    for number, text in enumerate(_lines(path), 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            if not text.endswith(b"\n"):
                return
            if text.isspace():
                continue
            line = None
        try:
            if not isinstance(line, dict):
                raise ValueError("it is not a JSON object")
            yield parse(line)
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None


def finite_or_none(name: str, value: object) -> float | None:
    """Return `value` if it is a finite number, and None if it is null or not finite. Refuse any other type."""
    if isinstance(value, (float, int)):
        return value if -MAX_MAGNITUDE < value < MAX_MAGNITUDE else None
    if value is not None:
        raise ValueError(f"{name} is not a number")
    return None
