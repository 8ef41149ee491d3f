"""The files in a run's output folder, and the lock that lets only one run write them."""

import errno
import fcntl
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import yaml

from megalign.config.loading import dump_run, load_stored
from megalign.config.run import RunConfig
from megalign.data.images.image import Image
from megalign.data.images.thumbnails import save_thumbnails
from megalign.errors import UserError, as_user_error
from megalign.platform import ranks
from megalign.platform.disk import flush, lexists, unused_path, write_atomically
from megalign.platform.packages import versions
from megalign.training.checkpointing.index import Checkpoint, Progress, checkpoints_by_step


def is_run_config(path: Path) -> bool:
    """Return whether megalign wrote this `config.yaml`. Other programs and users have files of that name too."""
    with as_user_error(f"read {path}"):
        return path.is_file() and b"\nversions:" in path.read_bytes()


def config_text(run: RunConfig) -> str:
    """Return the settings and the installed packages' versions as YAML."""
    installed = {name: version for name, version in versions().items() if version}
    return yaml.safe_dump(dump_run(run) | {"versions": installed}, sort_keys=False, allow_unicode=True)


def _step_of(line: bytes) -> int | None:
    """Return the step of a line of `metrics.jsonl`, or None if a kill, a crash or a full disk has damaged the line."""
    with suppress(ValueError, LookupError, TypeError):
        return int(json.loads(line)["step"])
    return None


class RunFolder:
    """A run's `output` folder, with its settings, metrics, checkpoints, saved rollouts and exported model."""

    def __init__(self, run: RunConfig) -> None:
        if run.output is None:
            raise UserError("output is required: add output=FOLDER to the command")
        self.path = Path(run.output).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.rollouts = self.path / "rollouts"
        self.lock = self.path / ".lock"

    def phase_model(self, phase_folder: str) -> Path:
        return self.path / phase_folder / "model"

    def owns(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint is this run's own, and not that of a run which this one forks."""
        return checkpoint.path.parent == self.checkpoints

    def earlier_run(self) -> RunConfig | None:
        """Return the settings of the run that has results here, if any. Other files, such as logs, do not count."""
        with self.writing():
            existing = [path for path in (self.metrics, self.checkpoints, self.model, self.adapter) if lexists(path)]
            has_run_config = is_run_config(self.config)
        if has_run_config:
            return load_stored(self.config) if existing or any(self.path.glob("*/*/origin.json")) else None
        if lexists(self.config):
            existing = [self.config]
        if existing:
            raise UserError(f"output {self.path} belongs to another run (it has {existing[0].name}); choose another")
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock. The system releases it with its process, so a killed run leaves no stale lock."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            file = self.lock.open("a")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"output {self.path} is in use by a run that is still running; choose another"
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                print(f"warning: {self.path} is on a file system without locks; start no second run in it", flush=True)
            yield

    def write_config(self, run: RunConfig) -> None:
        with self.writing():
            write_atomically(self.config, config_text(run).encode())

    def log(self, line: Mapping[str, float]) -> None:
        """Append a line to `metrics.jsonl`. JSON has no NaN or infinity, so those become null."""
        finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with self.writing(), self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def save_rollout(self, step: int, lines: Iterable[str]) -> None:
        """Write a step's answers from rank 0. Every rank must call this."""

        def write() -> None:
            with self.writing():
                self.rollouts.mkdir(exist_ok=True)
                write_atomically(self.rollouts / f"step_{step}.jsonl", "".join(lines).encode())

        ranks.on_rank_0(write)

    def save_thumbnails(self, images: Iterable[Image]) -> None:
        """Write a small copy of each new image from rank 0. Every rank must call this."""

        def write() -> None:
            with self.writing():
                save_thumbnails(self.path, images)

        ranks.on_rank_0(write)

    def flush_metrics(self) -> None:
        """Flush `metrics.jsonl` to disk. A checkpoint or an export relies on the lines so far being there."""
        if self.metrics.exists():
            with self.writing():
                flush(self.metrics)

    def evaluation_metrics(self) -> list[str]:
        """Return the names of the evaluation metrics. If the run evaluates at all, its first line has them."""
        with suppress(OSError, ValueError), self.metrics.open("rb") as file:
            return [name for name in json.loads(file.readline()) if name.startswith("eval/")]
        return []

    def finished_step(self) -> int | None:
        """Return the step at which the run finished, or None. `model` exists only while no step has followed it."""
        if not self.model.exists():
            return None
        if not self.metrics.exists():
            raise UserError(f"output {self.path} belongs to another run (it has model); choose another")
        try:
            lines = self.metrics.read_bytes().splitlines()
            if lines and (step := _step_of(lines[-1])) is not None:
                return step
            # The file has been cut. The last step is in what is left of its line, or it has a checkpoint.
            logged = [int(match[1]) for line in lines[-2:] if (match := re.match(rb'{"step": (\d+),', line))]
            return max([*logged, *checkpoints_by_step(self.checkpoints)])
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the last line of {self.metrics}, which says where the run ended") from error

    def partial_export(self, step: int, precision: str) -> Path:
        return self.path / f".model.step_{step}.{precision}"

    def rewind(self, progress: Progress, precision: str, phase_ends: Mapping[str, int]) -> None:
        """Return the folder to its state at a checkpoint. Later metrics and earlier exports are moved aside.

        `phase_ends` has the last step of each declared phase, by the phase's folder.
        """
        phases_to_train = [phase for phase, last_step in phase_ends.items() if last_step > progress.step]
        with self.writing():
            for model in filter(lexists, map(self.phase_model, phases_to_train)):
                model.rename(unused_path(model.with_name("model_earlier")))
            if (finished := self.finished_step()) is not None:
                for path in filter(Path.exists, (self.adapter, self.model)):
                    path.rename(unused_path(path.with_name(f"{path.name}_step_{finished}")))
            # An adapter is the run's own, and will be written again, only if the model's export had begun too.
            if partial_exports := set(self.path.glob(".model.step_*")):
                shutil.rmtree(self.adapter, ignore_errors=True)
            if lexists(self.adapter):
                self.adapter.rename(unused_path(self.path / "adapter_earlier"))
            unfinished = {*partial_exports, *self.checkpoints.glob(".step_*"), *self.path.glob(".adapter.*")}
            unfinished.update(path for phase in phase_ends for path in (self.path / phase).glob(".model.*"))
            for path in unfinished - {self.partial_export(progress.step, precision)}:
                shutil.rmtree(path, ignore_errors=True)
            self._rewind_metrics(progress)

    def _rewind_metrics(self, progress: Progress) -> None:
        """Move the lines from after a checkpoint to `abandoned.jsonl`, and drop any that were not written in full."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        kept, later = list[bytes](), list[bytes]()
        for number, line in enumerate(content.splitlines()):
            if (step := _step_of(line)) is not None:
                # The count alone would keep too many lines if an earlier start has dropped some.
                (kept if number < progress.lines and step <= progress.step else later).append(line + b"\n")
        if later:
            abandoned = self.path / "abandoned.jsonl"
            earlier = abandoned.read_bytes() if abandoned.exists() else b""
            write_atomically(abandoned, earlier[: earlier.rfind(b"\n") + 1] + b"".join(later))
        if b"".join(kept) != content:
            write_atomically(self.metrics, b"".join(kept))
        progress.lines = len(kept)

    def prune(self, keep: int, progress: Progress) -> None:
        """Keep the newest checkpoints, and the best one with a link to it."""
        steps, best = checkpoints_by_step(self.checkpoints), progress.best.step if progress.best else -1
        with self.writing():
            self._link_best(steps.get(best))
            for step, path in list(steps.items())[keep:]:
                if step != best:
                    # Renamed first, so that a kill cannot leave half of it under its name.
                    shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))

    def _link_best(self, best: Path | None) -> None:
        link, partial = self.checkpoints / "best", self.checkpoints / ".best"
        # Some ways of copying a run turn the link into a folder.
        if link.exists() and not link.is_symlink():
            link.rename(unused_path(link.with_name("best_earlier")))
        if best is None:
            return link.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
        try:
            partial.symlink_to(best.name)
        except OSError as error:
            return print(f"warning: the best checkpoint is {best}, but no link can be made: {error.strerror}")
        partial.replace(link)

    def writing(self) -> AbstractContextManager[None]:
        """Return a context that turns a failure to write into a `UserError` which names the folder."""
        return as_user_error(f"write to output {self.path}")
