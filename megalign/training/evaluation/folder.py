"""The output folder of `megalign eval`."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from megalign.config.run import RunConfig
from megalign.data.images.image import Image
from megalign.data.images.thumbnails import save_thumbnails
from megalign.errors import UserError, as_user_error
from megalign.platform.disk import atomic_rename, lexists, write_atomically
from megalign.training.run_folder import config_text, is_run_config

RESULT_FILES = (
    *("metrics.jsonl", "answers.jsonl"),
    *("checkpoints", "model", "adapter", "slurm", ".lock"),
    *("config.json", "checkpoint.json"),
)
"""A folder that has one of these holds an earlier evaluation, a run that may be only starting, or a model."""
RUN_FOLDERS = ("checkpoints", "model", "adapter", "rollouts", "iteration_*", "metrics.jsonl")
"""The names in a run's folder that the run itself reads and writes."""


class EvalFolder:
    """The folder of one evaluation. Its results appear only at the end, so a failed command can be run again."""

    def __init__(self, output: str) -> None:
        self.path = Path(output).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.answers = self.path / "answers.jsonl"
        self.partial_answers = self.path / f".answers.{uuid4().hex[:8]}"

    def check(self) -> None:
        """Refuse a folder in which the results would replace anything, or be mistaken for those of a run."""
        with self._writing():
            found = [name for name in RESULT_FILES if lexists(self.path / name)]
            if found or is_run_config(self.path / "config.yaml"):
                name, inside = next(iter(found), "config.yaml"), self.path / "eval"
                raise UserError(f"output {self.path} has {name} already; choose a new folder, such as {inside}")
            path = self.path.resolve()
            for each in (path, *path.parents):
                if any(map(each.match, RUN_FOLDERS)) and is_run_config(each.parent / "config.yaml"):
                    raise UserError(f"output {self.path}: the run in {each.parent} needs {each.name}; choose another")

    def add_answers(self, records: Iterable[Mapping[str, Any]], images: Iterable[Image] = ()) -> None:
        with self._writing():
            save_thumbnails(self.path, images)
            self.path.mkdir(parents=True, exist_ok=True)
            with self.partial_answers.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(map(_json_line, records))

    def finish(self, run: RunConfig, metrics: Mapping[str, float]) -> None:
        # Another command may have taken the folder in the meantime.
        self.check()
        with self._writing():
            # With a config.yaml, `train` would take this folder for a run that it may resume.
            write_atomically(self.path / "eval.yaml", config_text(run).encode())
            atomic_rename(self.partial_answers, self.answers)
            write_atomically(self.metrics, _json_line(metrics).encode())

    def discard_partial_answers(self) -> None:
        with suppress(OSError):
            self.partial_answers.unlink()

    def _writing(self) -> AbstractContextManager[None]:
        return as_user_error(f"write to output {self.path}")


def _json_line(record: Mapping[str, Any]) -> str:
    return json.dumps({name: _null_unless_finite(value) for name, value in record.items()}, ensure_ascii=False) + "\n"


def _null_unless_finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_null_unless_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
