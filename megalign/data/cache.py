"""Tokenise a source once, in parallel, and reuse the result for as long as none of its inputs change."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from megalign.data.groups import RowEncoder
from megalign.data.images.loading import ImageLoader
from megalign.data.images.store_files import ImageFiles
from megalign.data.location import BadRowError, Row, RowLocation, Rows
from megalign.data.readers.sources import FileSource, RowSource
from megalign.data.settings import FIELDS
from megalign.data.store import StoreChunk, TokenStore, pack_rows, write_store
from megalign.errors import UserError
from megalign.platform.disk import atomic_rename
from megalign.platform.process_pool import map_in_processes

CHUNK_ROWS = 256
UNUSED_SECONDS = 30 * 86400
"""How long an entry is kept after it was last opened."""
ABANDONED_SECONDS = 3600
"""How long an unfinished entry is kept after it was last written to."""
ENTRY_NAME = re.compile(r"tokens-[0-9a-f]{32}(\.lock|\.[0-9a-f]{32})?")
"""The name of an entry, of its lock or of an unfinished entry. Nothing else in the folder is ever removed."""


def load_or_tokenise(source: RowSource, row_encoder: RowEncoder) -> TokenStore:
    """Return the cached tokens of `source`, and tokenise it first if the cache has no entry for it."""
    root = _cache_root(row_encoder.settings.cache)
    key = json.dumps([source.identity(), _encoder_identity(row_encoder)], sort_keys=True, default=str)
    if row_encoder.reads_images:
        # Equal files in two folders refer to different images.
        key += str([Path(path).absolute() for path in source.paths] if isinstance(source, FileSource) else Path.cwd())
    while store := _try_open(folder := root / f"tokens-{hashlib.sha256(key.encode()).hexdigest()[:32]}"):
        if not (change := store.changed_images()):
            return store
        # Another run may still be reading this entry, so the changed images get one of their own.
        key += change
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _exclusive_lock(folder):
            return _try_open(folder) or _build(folder, source, row_encoder)
    except OSError as error:
        raise UserError(f"cannot write tokens to {root}: {error.strerror}; data.cache names another folder") from error


def _cache_root(configured: str | None) -> Path:
    """Return `data.cache`, or else the user's cache folder, or else a private temporary folder.

    The last is for containers, which often have no writable home.
    """
    if configured:
        return Path(configured).expanduser().resolve()
    with suppress(OSError, RuntimeError):
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "megalign"
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    root = Path(tempfile.gettempdir()) / f"megalign-cache-{os.getuid()}"
    with suppress(OSError):
        root.mkdir(0o700, exist_ok=True)
        if root.lstat().st_uid == os.getuid():
            return root
    raise UserError("there is no folder to write tokens to: set data.cache")


def _encoder_identity(row_encoder: RowEncoder) -> object:
    """Return everything apart from the rows that affects the tokens, as part of the cache key."""
    chat_encoder = row_encoder.chat_encoder
    tokenizer = chat_encoder.tokenizer
    tokenizer("")  # A first call resets the truncation and padding that a tokenizer's file may hold.
    settings = row_encoder.settings.model_dump(exclude={"train", "prompts", "eval", "shuffle", "cache"})
    attributes = {each.name: getattr(row_encoder, each.name) for each in fields(row_encoder)}
    tokens = [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return attributes | {
        "settings": settings,
        "chat_encoder": [*tokens, tokenizer.chat_template, chat_encoder.stop_tokens],
        "image_processor": chat_encoder.image_processor and chat_encoder.image_processor.identity(),
        "code": _code_version(),
    }


@cache
def _code_version() -> list[str]:
    """Return a hash of this package's source, and the versions of the libraries that tokenise."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return [hashlib.sha256(sources).hexdigest(), *map(version, ("transformers", "tokenizers"))]


def _try_open(folder: Path) -> TokenStore | None:
    """Open an entry and mark it as used. Return None if it is missing or damaged."""
    with suppress(OSError):
        os.utime(folder)
    try:
        return TokenStore(folder)
    except (OSError, ValueError):
        return None


@contextmanager
def _exclusive_lock(folder: Path) -> Iterator[None]:
    """Let one rank tokenise while the others wait. Where locks do not reach across nodes, one rank per node does."""
    with folder.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(folder: Path, source: RowSource, row_encoder: RowEncoder) -> TokenStore:
    """Tokenise `source` into a temporary folder, and rename that to `folder` once it is complete."""
    partial = folder.with_suffix(f".{uuid4().hex}")
    files = ImageFiles(partial)
    loader = ImageLoader(row_encoder.settings, files)

    def encode(chunk: tuple[tuple[RowLocation, Row | BadRowError], ...]) -> StoreChunk:
        return pack_rows((location, row_encoder.encode(location, row, loader)) for location, row in chunk)

    _remove_stale_entries(folder.parent)
    if folder.exists() and not _try_open(folder):
        shutil.rmtree(folder, ignore_errors=True)
    partial.mkdir()
    try:
        rows = row_encoder.join_text_pairs(_read_rows(source, row_encoder, files))
        write_store(partial, map_in_processes(encode, rows, CHUNK_ROWS))
        atomic_rename(partial, folder)
    except OSError:
        if not _try_open(folder):
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return TokenStore(folder)


def _read_rows(source: RowSource, row_encoder: RowEncoder, files: ImageFiles) -> Rows:
    """Yield the rows of `source`. Their embedded images go to `files` at once, since many rows are read ahead."""
    columns = [name.strip().lower() for name in row_encoder.settings.columns.values() if name]
    field_names = {*FIELDS, *columns, *(name.partition(".")[0] for name in columns)}
    if not row_encoder.reads_images:
        yield from source.rows(field_names)
        return
    for location, row in source.rows(field_names, files.add):
        yield location, row if isinstance(row, BadRowError) else row_encoder.images.stored(row, files)


def _remove_stale_entries(root: Path) -> None:
    for path in root.iterdir():
        with suppress(OSError):
            last_used = max(each.stat().st_mtime for each in [path, *path.glob("tokens")])
            max_age = ABANDONED_SECONDS if path.suffix and path.is_dir() else UNUSED_SECONDS
            if ENTRY_NAME.fullmatch(path.name) and last_used < time.time() - max_age:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
