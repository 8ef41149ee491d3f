"""Open a data file, and pass it to the reader that its first bytes call for."""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from megalign.data.images.image import media_type
from megalign.data.location import Row, RowLocation, Rows, RowWithoutNulls, StoreImage, is_too_deep
from megalign.data.readers.csv_rows import csv_rows
from megalign.data.readers.json_rows import json_rows
from megalign.errors import UserError, as_user_error, first_line

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".csv", ".tsv")
GZIP_SIGNATURE = b"\x1f\x8b"
PARQUET_SIGNATURE = b"PAR1"
UNSUPPORTED_SIGNATURES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
ARROW_BATCH_ROWS = 256
BINARY_BATCH_ROWS = 8
"""The batch size for a table with a binary column, whose values may be images of many megabytes."""
PARQUET_BUFFER_BYTES = 2**20
ARROW_JSON_TYPE = "arrow.json"


def data_suffix(path: str) -> str:
    """Return the file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.lower().removesuffix(".gz")).suffix


def reading_file(path: str) -> AbstractContextManager[None]:
    """Return a context that turns a failure to read, decompress or decode `path` into a `UserError`."""
    return as_user_error(f"read {path}", UnicodeError, EOFError, zlib.error)


def read_rows(path: str, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
    """Yield each row of a file with its location. The lower-case `field_names` identify a CSV file's header."""
    with reading_file(path), Path(path).expanduser().open("rb") as stored:
        binary: Any = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(GZIP_SIGNATURE) else stored
        head = binary.peek(1024)[:1024]
        if file_type := UNSUPPORTED_SIGNATURES.get(head[:4]):
            raise UserError(f"{path} is {file_type}; save it as JSON Lines, JSON, CSV or Parquet, plain or with gzip")
        if head.startswith(PARQUET_SIGNATURE):
            yield from _parquet_rows(binary, path, store_image)
            return
        # A bad byte becomes a surrogate, so that it is reported on its own line, not where its block began.
        file = io.TextIOWrapper(binary, json.detect_encoding(head), errors="surrogateescape")
        if data_suffix(path) in JSON_SUFFIXES or head.decode(file.encoding, "ignore").lstrip().startswith(("{", "[")):
            yield from json_rows(file, path, field_names)
        else:
            yield from csv_rows(file, path, field_names)


def _parquet_rows(file: Any, path: str, store_image: StoreImage | None) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # Without a buffer, Arrow reads each column of a row group whole.
        table = ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
        yield from arrow_rows(table.iter_batches(arrow_batch_rows(table.schema_arrow)), path, store_image)
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from error


def arrow_batch_rows(schema: Any) -> int:
    """Return how many rows of a table to convert at a time."""
    return BINARY_BATCH_ROWS if any("binary" in str(column.type) for column in schema) else ARROW_BATCH_ROWS


def arrow_rows(batches: Iterable[Any], path: str, store_image: StoreImage | None = None) -> Rows:
    """Yield the rows of Arrow record batches as plain JSON values.

    Nulls are left out, because Arrow gives each object the keys of all the other objects in its column.
    """

    def convert(value: object) -> Any:
        return store_image(value) if store_image and isinstance(value, bytes) and media_type(value) else _as_text(value)

    for number, row in enumerate((row for batch in batches for row in _batch_rows(batch)), 1):
        location = RowLocation(path, number, "row")
        if is_too_deep(row):
            raise location.depth_error()
        text = json.dumps(row, default=convert, ensure_ascii=False)
        location.check_size(len(text))
        kept = json.loads(text, object_pairs_hook=_without_nulls)
        if "null" in text:
            kept = RowWithoutNulls(kept)
            kept.with_nulls = json.loads(text)
        yield location, kept


def _batch_rows(batch: Any) -> list[Row]:
    json_columns = [column for column in batch.schema if ARROW_JSON_TYPE in str(column.type)]
    return [
        row | {each.name: _decode_json(row[each.name], each.type) for each in json_columns} for row in batch.to_pylist()
    ]


def _decode_json(value: Any, arrow_type: Any) -> Any:
    """Parse the parts of `value` that have Arrow's JSON type, in which `datasets` stores objects whose keys vary."""
    if isinstance(value, dict):
        return {key: _decode_json(each, arrow_type.field(key).type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(each, arrow_type.value_type) for each in value]
    with suppress(ValueError, RecursionError):
        return json.loads(value) if value and getattr(arrow_type, "extension_name", None) == ARROW_JSON_TYPE else value
    return value


def _as_text(value: object) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _without_nulls(pairs: list[tuple[str, Any]]) -> Row:
    return {key: value for key, value in pairs if value is not None}
