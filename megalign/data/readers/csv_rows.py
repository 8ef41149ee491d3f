"""Stream the rows of a CSV or TSV file, as spreadsheets and data frames save it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TextIO

from megalign.data.fields import is_serialised_chat, structured
from megalign.data.location import MAX_ROW_CHARACTERS, BadRowError, Row, RowLocation, Rows

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20
OPTIONAL_FIELDS = {
    *("system", "tools", "context", "history", "images"),
    *("label", "preference", "score", "scores", "margin"),
}
"""The fields that hold neither a prompt nor an answer. A title line may begin with such a word."""
QUOTING_SAMPLE_CHARACTERS = 2**20
"""How much of a tab-separated file is read ahead to decide whether its quotes are text."""
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
LITERAL_SPACE, LITERAL_QUOTE = "\ud820", "\ud822"
"""Placeholders that hide a space or a quote from the `csv` module. They are surrogates, which no valid text has."""


def csv_rows(file: TextIO, path: str, field_names: Collection[str]) -> Rows:
    """Yield each row with its location. The header is the line that names the lower-case `field_names`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _checked_lines(file, path)
    head = list(islice(lines, HEADER_SEARCH_LINES)) or [""]
    title_lines, delimiter = _find_header(head, field_names)
    head = head[title_lines:]
    lines = chain(head, lines)
    if delimiter == "\t":
        lines = _with_literal_quotes(lines, head[0].count("\t"))
    if (padding := _padding(head, delimiter)) == 1:
        lines = _with_literal_indentation(lines, delimiter)
    names: list[str] = []
    location = RowLocation(path, title_lines + 1)
    row_characters = 0

    def within_size_limit(line: str) -> str:
        nonlocal row_characters
        row_characters += len(line)
        location.check_size(row_characters)
        return line

    reader = csv.reader(map(within_size_limit, lines), delimiter=delimiter, strict=True, skipinitialspace=padding > 0)
    try:
        for raw_cells in reader:
            cells = [cell.replace(LITERAL_SPACE, " ").replace(LITERAL_QUOTE, '"') for cell in raw_cells]
            if "".join(cells).strip():
                if delimiter == "\t":
                    _check_no_swallowed_rows(cells, len(names), location)
                if not names:
                    names = _read_header(cells, location)
                elif not _repeats_header(cells, names):
                    yield location, _as_row(names, cells, location)
            location, row_characters = RowLocation(path, title_lines + reader.line_num + 1), 0
    except csv.Error as error:
        raise location.error(f"not CSV ({error}); write a quote inside a quoted cell twice") from error


def _checked_lines(file: TextIO, path: str) -> Iterator[str]:
    """Yield the file's lines, without ever holding one that exceeds the size limit. A final Ctrl-Z is dropped."""
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        RowLocation(path, number).check_text(line)
        yield line.removesuffix("\x1a")


def _find_header(head: list[str], field_names: Collection[str]) -> tuple[int, str]:
    """Return the header's index in `head`, and its delimiter.

    `csv.Sniffer` cannot skip a title, and may take the punctuation of the prose in the cells for the delimiter.
    """

    def rank(line: str, delimiter: str) -> tuple[int, int]:
        cells = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
        names = [cell for cell in cells if cell in field_names]
        return min(2, len(set(names) - OPTIONAL_FIELDS)), len(names)

    best_rank, index, delimiter = (0, False), 0, max(DELIMITERS, key=head[0].count)
    quotes = 0
    for number, line in enumerate(head):
        candidate = max(DELIMITERS, key=partial(rank, line))
        main_fields, fields = rank(line, candidate)
        # Once there is a header, a line inside one of its quoted cells cannot replace it.
        if (main_fields, fields > 0) > best_rank and quotes % 2 == 0:
            best_rank, index, delimiter, quotes = (main_fields, fields > 0), number, candidate, 0
        quotes += line.count('"') if best_rank[1] else 0
    # In a file of one column, a comma is text.
    return index, delimiter if delimiter in head[index] else "\t"


def _padding(head: list[str], delimiter: str) -> int:
    """Return how many spaces the header, which is `head[0]`, has after its delimiters, if the rows have them too."""

    def indents(text: str) -> set[int]:
        spaces = re.findall(rf"{re.escape(delimiter)}( *)[^\s{re.escape(delimiter)}]", QUOTED_CELL.sub("cell", text))
        return set(map(len, spaces))

    padding, in_rows = max(indents(head[0]), default=0), indents("".join(head[1:]))
    # If no cell of the rows begins with a single space, they are not padded, and their spaces are indentation.
    return 0 if padding == 1 and in_rows and 1 not in in_rows else padding


def _with_literal_indentation(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Keep the spaces that follow the one after a delimiter, all of which `skipinitialspace` would drop."""
    indentation = re.compile(f'(?:^|(?<={re.escape(delimiter)} )) (?! *")')
    return (indentation.sub(LITERAL_SPACE, line) for line in lines)


def _with_literal_quotes(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Yield the lines of a tab-separated file, with its quotes kept as text if the file does not quote its cells.

    That is decided at the first cell that begins with a quote. `tabs` is the number of tabs in the header.
    """
    for line in lines:
        if not line.startswith('"') and '\t"' not in line:
            yield line
            continue
        sample, characters = [line], len(line)
        while characters < QUOTING_SAMPLE_CHARACTERS and (more := next(lines, None)) is not None:
            sample.append(more)
            characters += len(more)
        is_text = _quotes_are_text(sample, tabs, is_complete=characters < QUOTING_SAMPLE_CHARACTERS)
        yield from (each.replace('"', LITERAL_QUOTE) if is_text else each for each in chain(sample, lines))


def _quotes_are_text(sample: list[str], tabs: int, is_complete: bool) -> bool:
    """Return whether the lines are not valid with quoted cells, while each is a whole row without them."""
    rows = [line.rstrip("\n").split("\t") for line in sample if line.strip()]
    cells = [cell for row in rows for cell in row]
    if any(len(row) != tabs + 1 for row in rows) or any('""' in cell and QUOTED_CELL.fullmatch(cell) for cell in cells):
        return False
    if not tabs and any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
        return False  # With one column, the lines of a quoted cell look like rows too.
    reader = csv.reader(sample, delimiter="\t", strict=True)
    try:
        list(reader)
    except csv.Error:
        # A quoted cell may go on past the end of the sample.
        return is_complete or reader.line_num < len(sample)
    return False


def _check_no_swallowed_rows(cells: list[str], columns: int, location: RowLocation) -> None:
    """Refuse a quoted cell whose later lines all look like rows.

    Many tab-separated files quote nothing, so a quote at the start of a cell may be part of the text.
    """
    for cell in cells:
        _, *later_lines = cell.split("\n")
        if columns > 1 and later_lines and all(re.search(r"\S\t", line) for line in later_lines):
            raise location.error(
                "a cell that opens with a quote swallows the next rows; quote it and double its quotes"
            )


def _read_header(cells: list[str], location: RowLocation) -> list[str]:
    names = [cell.strip().strip('"') for cell in cells]
    for name, count in Counter(name.lower() for name in names if name).items():
        if count > 1:
            raise location.error(f"the header has the column {name!r} twice")
    return names


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Return whether a row is the header again, as it is at each seam of concatenated files."""
    return [cell.lstrip("\ufeff").strip().strip('"') for cell in cells] == names


def _as_row(names: list[str], cells: list[str], location: RowLocation) -> Row | BadRowError:
    """Pair the cells with their column names. Unnamed columns and empty cells at the end of a row are ignored."""
    width = max((count for count, name in enumerate(names, 1) if name), default=0)
    if len(cells) != len(names) and (len(cells) < width or "".join(cells[width:]).strip()):
        return location.error(
            f"the row has {len(cells)} cells, and the header {width}; quote a cell that holds a delimiter or a new line"
        )
    # Only chat messages are parsed here, because an answer may itself be JSON text.
    values = (structured(cell) if is_serialised_chat(cell) else cell for cell in cells)
    return {name: value for name, value in zip(names, values, strict=False) if name}
