"""What a run writes."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml

from megalign.errors import UserError
from megalign.platform.packages import versions
from megalign.training.config import dump_run
from megalign.training.settings import Run


class RunFolder:
    def __init__(self, run: Run) -> None:
        if run.output is None:
            raise UserError("output is required: add output=FOLDER to the command")
        self.path = Path(run.output).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"

    def check_free(self) -> None:
        """Other files, such as a job's log, may be there already."""
        with self._writing():
            for path in (self.config, self.metrics, self.model):
                if path.exists() or path.is_symlink():
                    raise FileExistsError(0, "", str(path))

    @contextmanager
    def claimed(self, run: Run) -> Iterator[None]:
        """Of two runs that start at once, one gets the folder. A run that fails before it logs gives it back."""
        self.check_free()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            file = self.config.open("x", encoding="utf-8")
        try:
            with self._writing(), file:
                installed = {name: version for name, version in versions().items() if version}
                yaml.safe_dump(dump_run(run) | {"versions": installed}, file, sort_keys=False, allow_unicode=True)
            yield
        finally:
            if not self.metrics.exists():
                self.config.unlink()

    def log(self, line: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so a metric that is one is null."""
        finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with self._writing(), self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                found = Path(error.filename).name
                raise UserError(f"output {self.path} belongs to another run (it has {found}); choose another") from None
            raise UserError(f"cannot write to output {self.path}: {error.strerror}") from error
