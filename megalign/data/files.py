"""Read the rows of a JSON Lines file."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megalign.errors import UserError

MAX_ROW_CHARACTERS = 2**24
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Place:
    path: str
    line: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.line}"

    def error(self, problem: object) -> UserError:
        return UserError(f"{self}: {problem}")


def read_rows(path: str) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Blank lines are skipped. UTF-8, UTF-16 and UTF-32 are told apart by their first bytes."""
    try:
        with Path(path).expanduser().open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # A bad byte becomes a surrogate, so that it is reported on its own line, not where its block began.
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
                place = Place(path, number)
                if len(line) > MAX_ROW_CHARACTERS:
                    raise place.error(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters")
                # Files that were joined end to end have a byte-order mark at each seam.
                if text := line.lstrip("\ufeff").rstrip("\x1a \t\n").strip():
                    yield place, _parse(place, text)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _parse(place: Place, text: str) -> dict[str, Any]:
    if SURROGATE.search(text):
        raise place.error("this is not UTF-8 text; save the file as UTF-8")
    try:
        row = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise place.error(f"not JSON Lines, one object a line ({error.msg}, column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise place.error("the row is nested too deeply, or holds a number that is too long") from error
    if not isinstance(row, dict):
        raise place.error(f"not JSON Lines, one object a line (found a {type(row).__name__})")
    return row
