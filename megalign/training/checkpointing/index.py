"""Read and write a checkpoint's index, and check the files against it. None of this needs Megatron."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megalign.errors import UserError, error_reason
from megalign.platform.disk import checksum, write_atomically
from megalign.recipes.requirements import RemoteSave

FORMAT = 2
INDEX = "checkpoint.json"
DESCRIPTION = "description"
"""The folder of the model's config and tokenizer."""


class DamagedCheckpointError(UserError):
    """A checkpoint's index cannot be read."""


class BestStep(BaseModel):
    metric: str
    step: int
    value: float


class Progress(BaseModel):
    """A run's position.

    Together with the settings, it determines the rows, the learning rate and all random numbers.
    """

    step: int = 0
    skipped: int = 0
    updates: dict[str, int] = {}
    """The number of optimizer updates, by role. Format 1 has none: there, each step that is not skipped is one."""
    lines: int = 0
    """The number of lines in `metrics.jsonl`."""
    evaluated: int = -1
    """The last step whose evaluation is complete."""
    eval_rows: dict[str, int] = {}
    """The number of rows done in each set, while an evaluation is under way."""
    eval_sums: dict[str, float] = {}
    """The sum that those rows have added to each metric."""
    best: BestStep | None = None


class CheckpointIndex(BaseModel):
    """The contents of `checkpoint.json`. Each model on a worker adds two more keys, `ROLE` and `ROLE_owner`."""

    model_config = ConfigDict(extra="allow")

    progress: Progress
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    base: str | None = None
    """The model that the run started from. In format 1 that is always its `model`."""
    full: list[str] | None = None
    """The modules that LoRA trains in full. If this is absent, they are those of `lora.full`."""
    save_seconds: float
    recipe: str | None = Field(default=None, pattern=r"^recipe-[0-9a-f]{8}\.safetensors$")
    """The file of the recipe's state. A worker's save has none."""
    files: dict[str, int]
    """The CRC-32 of each file, by its path inside the checkpoint."""

    def remote_save(self, role: str) -> RemoteSave | None:
        """Return the save that a model's worker made for this checkpoint, if the model was on a worker."""
        extra = self.model_extra or {}
        return RemoteSave(extra[role], extra.get(f"{role}_owner")) if extra.get(role) else None

    def set_remote_save(self, role: str, save: RemoteSave) -> None:
        setattr(self, role, save.name)
        setattr(self, f"{role}_owner", save.owner)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, with the contents of its index."""

    path: Path
    index: CheckpointIndex

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / INDEX).read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"checkpoint {path} has format {stored['format']}; upgrade megalign to read it")
            if _index_checksum(stored["index"]) != stored["checksum"]:
                raise ValueError("its checksum is wrong")
            return cls(path, CheckpointIndex.model_validate(stored["index"]))
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            reason = error_reason(error)
            raise DamagedCheckpointError(f"checkpoint {path} is damaged: cannot read {INDEX} ({reason})") from error

    def write_index(self) -> None:
        index = self.index.model_dump()
        stored = {"format": FORMAT, "checksum": _index_checksum(index), "index": index}
        write_atomically(self.path / INDEX, json.dumps(stored, indent=1).encode())

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Describe the first missing or corrupt file, or return None. Each of `ranks` ranks checks its own share."""
        for name, expected in sorted(self.index.files.items())[rank::ranks]:
            path = self.path / name
            if ".." in Path(name).parts or Path(name).is_absolute() or not path.is_file():
                return f"checkpoint {self.path} is damaged: {name} is missing"
            try:
                if checksum(path) != expected:
                    return f"checkpoint {self.path} is damaged: {name} fails its checksum"
            except OSError as error:
                return f"checkpoint {self.path} is damaged: cannot read {name} ({error.strerror})"
        return None


def _index_checksum(index: object) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def checkpoints_by_step(folder: Path) -> dict[int, Path]:
    """Return the complete checkpoints of a `checkpoints` folder by step, newest first."""
    by_step = {
        int(match[1]): path for path in folder.glob("step_*") if (match := re.fullmatch(r"step_(\d+)", path.name))
    }
    return dict(sorted(by_step.items(), reverse=True))


def find_checkpoint(name: str) -> Checkpoint:
    """Open a checkpoint's folder, or the newest checkpoint of a run's folder."""
    path = Path(name).expanduser()
    if not path.is_dir():
        raise UserError(f"checkpoint {name} was not found: there is no such folder")
    if newest := next(iter((checkpoints_by_step(path / "checkpoints") or checkpoints_by_step(path)).values()), None):
        return Checkpoint.open(newest)
    if not (path / INDEX).exists() and not path.resolve().name.startswith("step_"):
        hint = f"; its finished model is {path / 'model'}" if (path / "model").is_dir() else ""
        raise UserError(f"{name} is neither a checkpoint nor a run that has one{hint}")
    return Checkpoint.open(path.resolve())
