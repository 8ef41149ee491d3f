"""Keep the log-probs of samples on disk, so that the memory they take does not grow with the data."""

import sqlite3
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Logprobs = NDArray[np.float32]


class LogprobStore:
    """A table from a sample's digest to its [scored tokens] log-probs, in the SQLite file `path` or a temporary one.

    Any thread may call it. One thread of its own uses the file, in the order of the calls.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @cached_property
    def _database(self) -> sqlite3.Connection:
        # Only one process uses the file, and a cluster's file system may have no locks.
        database = sqlite3.connect(f"{self.path.absolute().as_uri()}?nolock=1" if self.path else "", uri=True)
        # The journal protects the file from a kill. A power cut may still damage it, which the checksums reveal.
        database.executescript(
            "PRAGMA synchronous = OFF; PRAGMA trusted_schema = OFF;"
            "CREATE TABLE IF NOT EXISTS logprobs (digest BLOB PRIMARY KEY, checksum INTEGER, fp32 BLOB)"
        )
        return database

    def get(self, digests: Iterable[bytes]) -> dict[bytes, Logprobs]:
        """Return the log-probs of those samples that are stored and intact."""
        return self._thread.submit(self._read, list(digests)).result()

    def add(self, logprobs: Mapping[bytes, Logprobs]) -> None:
        """Start to store these samples' log-probs. If the process is killed meanwhile, none of them is stored."""
        self.flush()
        self._writing = self._thread.submit(self._write, logprobs)

    def flush(self) -> None:
        """Wait until all that was added is in the file."""
        if self._writing:
            self._writing.result()

    def share(self, is_known: NDArray[np.bool_], logprobs: Logprobs) -> None:
        """Overwrite both arrays with those of the rank that reads the file. Here, every rank has its own file.

        `is_known` is [samples], and `logprobs` has the scored tokens of all those samples.
        """

    def close(self) -> None:
        """Finish writing, and close the file. The next call opens it again."""
        self._thread.submit(self._disconnect).result()
        self.flush()

    def _read(self, digests: list[bytes]) -> dict[bytes, Logprobs]:
        found = {}
        for digest in digests:
            match self._database.execute("SELECT checksum, fp32 FROM logprobs WHERE digest = ?", [digest]).fetchone():
                case checksum, bytes(data) if checksum == zlib.crc32(digest + data):
                    found[digest] = np.frombuffer(data, np.float32).copy()
        return found

    def _write(self, logprobs: Mapping[bytes, Logprobs]) -> None:
        blobs = ((digest, values.astype(np.float32).tobytes()) for digest, values in logprobs.items())
        rows = ((digest, zlib.crc32(digest + data), data) for digest, data in blobs)
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO logprobs VALUES (?, ?, ?)", rows)

    def _disconnect(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()
