"""The file in which a run keeps its reference log-probs, beside its checkpoints."""

import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megalign.errors import error_reason
from megalign.platform import ranks
from megalign.recipes.logprob_store import Logprobs, LogprobStore
from megalign.run_context import RunContext
from megalign.training.checkpointing.index import Checkpoint
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder


class ReferenceCache(LogprobStore):
    """A run's cache of reference log-probs. Every rank makes the same calls, and only rank 0 uses the file.

    What is missing from the file is computed again, so a file that cannot be read or written costs only a warning.
    """

    path: Path

    def __init__(self, job: Job, folder: RunFolder, checkpoint: Checkpoint | None, context: RunContext) -> None:
        """A resumed run keeps its file, a fork copies the file of its source, and a new run starts with none."""
        self.context, self.has_warned, self.is_rank_0 = context, False, ranks.rank() == 0
        # The name ties the file to the reference's weights.
        weights = job.fingerprints.get("reference", job.fingerprints["model"]) if self.is_rank_0 else ""
        super().__init__(folder.path / f"reference_logprobs_{weights[:8]}.sqlite")
        if self.is_rank_0 and not (checkpoint and folder.owns(checkpoint)):
            with self._warning_on_failure():
                self._remove()
                if checkpoint and (source := checkpoint.path.parent.parent / self.path.name).is_file():
                    shutil.copyfile(source, self.path)

    def share(self, is_known: NDArray[np.bool_], logprobs: Logprobs) -> None:
        is_known[:] = ranks.broadcast_on_host(is_known)
        if is_known.any():
            ranks.broadcast_in_place(logprobs)

    def _read(self, digests: list[bytes]) -> dict[bytes, Logprobs]:
        if self.is_rank_0:
            with self._warning_on_failure():
                return super()._read(digests)
        return {}

    def _write(self, logprobs: Mapping[bytes, Logprobs]) -> None:
        if self.is_rank_0:
            with self._warning_on_failure():
                super()._write(logprobs)

    def _remove(self) -> None:
        self._disconnect()
        for name in (f"{self.path.name}-journal", self.path.name):
            self.path.with_name(name).unlink(missing_ok=True)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if not self.has_warned:
                reason = error_reason(error)
                self.context.print(f"warning: cannot use {self.path} ({reason}), so some log-probs are computed again")
            self.has_warned = True
            # SQLite raises this very class for a damaged file, and a subclass for a failure such as a full disk.
            if type(error) is sqlite3.DatabaseError:
                with suppress(OSError):
                    self._remove()
