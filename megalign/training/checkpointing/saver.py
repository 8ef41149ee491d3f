"""Write a run's checkpoints in the background while it trains, and restore its state from one."""

import math
import shutil
import threading
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from megalign.bridge.export import write_files
from megalign.config.loading import dump_run
from megalign.errors import UserError, error_reason
from megalign.platform import ranks, stall
from megalign.platform.disk import atomic_rename, write_atomically
from megalign.recipes.recipe import Recipe
from megalign.recipes.requirements import POLICY, RemoteModel, RemoteSave
from megalign.rollout.prompt_order import PromptOrder
from megalign.training.checkpointing.index import (
    DESCRIPTION,
    Checkpoint,
    CheckpointIndex,
    Progress,
    checkpoints_by_step,
)
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder

if TYPE_CHECKING:
    from megalign.engine.engine import Engine

ASSUMED_BYTES_PER_SECOND = 100e6
"""How fast a rank is assumed to write, until a save has been timed."""
PROMPT_ORDER = "megalign/prompt_order"
"""The name under which the order of the prompts is stored beside the recipe's own arrays."""


@dataclass(frozen=True)
class RunState:
    """Everything that a checkpoint holds the state of. The recipe's `Requirements` decide which models there are."""

    engines: Mapping[str, "Engine"]
    """The trained local models, by role."""
    remote_models: Mapping[str, RemoteModel]
    recipe: Recipe
    order: PromptOrder

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the recipe's state, and the order of the prompts if asynchronous rollouts have changed it."""
        return self.recipe.state() | ({PROMPT_ORDER: self.order.state()} if self.order.moved else {})

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Load a checkpoint. Without one, the workers return to their starting weights."""
        if checkpoint:
            index, progress = checkpoint.index, checkpoint.index.progress
            for role, engine in self.engines.items():
                # Format 1 stored no update counts. There, every step that was not skipped was one update.
                update_count = progress.updates.get(role, progress.step - progress.skipped)
                engine.load_state(checkpoint.path / role, update_count=update_count)
            if index.recipe:
                arrays = load_file(checkpoint.path / index.recipe)
                if PROMPT_ORDER in arrays:
                    self.order.restore(arrays.pop(PROMPT_ORDER))
                self.recipe.restore(arrays)
        for role, model in self.remote_models.items():
            model.restore(checkpoint.index.remote_save(role) if checkpoint else None)


class CheckpointSaver:
    """The writer of a run's checkpoints.

    Every rank makes the same calls. At most one save runs at a time, and its failure is raised on all the ranks.
    """

    def __init__(self, job: Job, folder: RunFolder, state: RunState, restored: Checkpoint | None) -> None:
        self.job, self.folder, self.state = job, folder, state
        # Read these now, because the model's folder may have moved by the time of a save.
        self.hf_files = state.engines[POLICY].hf_files() if ranks.rank() == 0 else {}
        self.fingerprints = job.fingerprints if ranks.rank() == 0 else {}
        self.saved = restored.index.progress if restored and folder.owns(restored) else None
        """The progress in the newest checkpoint of this run's own folder, including one that is being written."""
        self.thread: threading.Thread | None = None
        self.failure: Exception | None = None
        self.remote_saves: dict[str, RemoteSave] = {}
        # Each trained number takes 12 bytes: its fp32 weight and two moments.
        size = 12 * sum(math.prod(shape) for spec in job.trained_specs.values() for shape in spec.trained.values())
        self.seconds = restored.index.save_seconds if restored else 1 + size / job.ranks / ASSUMED_BYTES_PER_SECOND
        """How long the last save took, or an estimate before the first one."""

    def start(self, progress: Progress) -> None:
        """Copy the state to host memory, and start writing it on another thread."""
        if progress == self.saved:
            return
        self.wait()
        started, recipe = time.monotonic(), save(self.state.arrays()) if ranks.rank() == 0 else b""
        snapshots = {}
        if self.saved is None or self.saved.step != progress.step:
            # Workers save first, so that no checkpoint ever names a save that its worker lacks.
            for role, model in self.state.remote_models.items():
                self.remote_saves[role] = model.save(
                    progress.step, [progress.step, *checkpoints_by_step(self.folder.checkpoints)]
                )
            snapshots = {role: engine.snapshot_state() for role, engine in self.state.engines.items()}
        self.saved = progress = progress.model_copy(deep=True)
        self.thread = threading.Thread(target=self._write, args=(progress, recipe, snapshots, started), daemon=True)
        self.thread.start()

    def wait(self) -> None:
        """Wait for a save that is running, and raise if it has failed on any rank."""
        if self.thread is None or self.saved is None:
            return
        while self.thread.is_alive():
            stall.heartbeat()
            self.thread.join(ranks.POLL_SECONDS)
        self.thread = None
        if failure := next(filter(None, ranks.gather(self.failure)), None):
            if not isinstance(failure, OSError | UserError):
                raise failure
            if ranks.rank() == 0:
                shutil.rmtree(self._partial(self.saved.step), ignore_errors=True)
            # No rank may exit before the partial folder is gone.
            ranks.gather(None)
            raise UserError(
                f"cannot save step {self.saved.step} in {self.folder.checkpoints}: {error_reason(failure)}. "
                "Earlier checkpoints are intact; run the same command to resume from the last one"
            )

    def _partial(self, step: int) -> Path:
        return self.folder.checkpoints / f".step_{step}.partial"

    def _write(self, progress: Progress, recipe: bytes, snapshots: dict[str, Any], started: float) -> None:
        partial, final = self._partial(progress.step), self.folder.checkpoints / f"step_{progress.step}"
        try:
            files = {
                str(Path(role, file)): crc
                for role, snapshot in snapshots.items()
                for file, crc in snapshot.write(partial / role).items()
            }
            if ranks.rank() == 0:
                self.folder.flush_metrics()
                if snapshots:
                    self._complete(partial, progress, recipe, files, time.monotonic() - started)
                    atomic_rename(partial, final)
                else:
                    self._update_progress(Checkpoint.open(final), progress, recipe)
                self.folder.prune(max(1, self.job.run.checkpoint.keep), progress)
            if snapshots:
                self.seconds = time.monotonic() - started
        except Exception as error:
            self.failure = error

    def _complete(self, folder: Path, progress: Progress, recipe: bytes, files: dict[str, int], seconds: float) -> None:
        """Add the config, the tokenizer, the recipe's state and the index to a folder that has the engines' state."""
        hf_files = {f"{DESCRIPTION}/{name}": content for name, content in self.hf_files.items()}
        write_files(folder, hf_files)
        index = CheckpointIndex(
            progress=progress,
            settings=dump_run(self.job.run),
            fingerprints=self.fingerprints,
            base=self.job.checkpoint.name,
            full=list(adapters.full) if (adapters := self.job.spec.adapters) else None,
            save_seconds=seconds,
            files=files | {name: zlib.crc32(content) for name, content in hf_files.items()},
        )
        for role, remote_save in self.remote_saves.items():
            index.set_remote_save(role, remote_save)
        _write_recipe_and_index(Checkpoint(folder, index), recipe)

    def _update_progress(self, checkpoint: Checkpoint, progress: Progress, recipe: bytes) -> None:
        """Record an evaluation that has advanced since the weights were saved. The index is replaced atomically."""
        index, old_recipe = checkpoint.index, checkpoint.index.recipe
        index.progress, index.settings, index.fingerprints = progress, dump_run(self.job.run), self.fingerprints
        index.files = {name: crc for name, crc in index.files.items() if name != old_recipe}
        _write_recipe_and_index(checkpoint, recipe)
        if old_recipe and old_recipe != index.recipe:
            (checkpoint.path / old_recipe).unlink()


def _write_recipe_and_index(checkpoint: Checkpoint, recipe: bytes) -> None:
    # The name depends on the contents, so the file that the old index names stays valid until the index is replaced.
    checkpoint.index.recipe = name = f"recipe-{zlib.crc32(recipe):08x}.safetensors"
    checkpoint.index.files[name] = zlib.crc32(recipe)
    write_atomically(checkpoint.path / name, recipe)
    checkpoint.write_index()
