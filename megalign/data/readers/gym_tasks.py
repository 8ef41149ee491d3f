"""Generate rows from the tasks of reasoning-gym, which is an optional dependency."""

import json
import warnings
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Self

import yaml

from megalign.data.location import RowLocation, Rows, StoreImage
from megalign.errors import UserError, closest_match, first_line

PREFIX = "reasoning-gym:"
VERSION = "0.1.25"
"""The version whose scorers have been read for `REFUSED_TASKS`. Another may execute text in other tasks."""
REFUSED_TASKS = {
    **dict.fromkeys(
        [
            *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication"),
            *("puzzle24", "simple_integration", "spiral_matrix", "string_insertion"),
        ],
        "its scorer runs the model's answer as Python code",
    ),
    **dict.fromkeys(["bitwise_arithmetic", "number_sorting"], "its scorer runs a field of the row as Python code"),
    **dict.fromkeys(["arc_agi", "rearc"], "its scorer rejects the right answer once the row has been stored"),
    "codeio": "it runs code from a dataset",
    "composite": "it can include any other task. Give data.train a list of tasks instead",
    **dict.fromkeys(["coin_flip", "complex_arithmetic", "game_of_life_halting"], "its scorer accepts wrong answers"),
}
DEFAULT_SIZES = {"train": 10_000, "test": 500}
MAX_SIZE = 1_000_000
HELD_OUT_ONE_IN = 5
MAX_MISSES = 1000
"""A task counts as exhausted once it has given this many questions in a row that are repeated or of the other split."""


def create_task(name: str, options: dict[str, Any]) -> Any:
    """Return reasoning-gym's dataset for a task. Raise `ValueError` for an unknown or refused task or option."""
    if name in REFUSED_TASKS:
        raise ValueError(f"the reasoning-gym task {name} is not supported, because {REFUSED_TASKS[name]}")
    tasks = _import_tasks()
    if name not in tasks:
        raise ValueError(f"reasoning-gym has no task {name!r}; the nearest is {closest_match(name, tasks)}")
    task_class, config_class = tasks[name]
    if unknown := sorted(options.keys() - config_class.__dataclass_fields__):
        raise ValueError(f"{name} has no option {unknown[0]}, only {', '.join(config_class.__dataclass_fields__)}")
    try:
        return task_class(config=config_class(**options))
    except (AssertionError, TypeError) as error:
        raise ValueError(f"{name} refuses its options: {first_line(error)}") from None


def check_installed() -> None:
    installed = [each.version for each in metadata.distributions(name="reasoning-gym")]
    if installed[:1] != [VERSION]:
        raise UserError(f"this needs version {VERSION} of reasoning-gym: pip install 'megalign[reasoning-gym]'")


def _import_tasks() -> dict[str, Any]:
    check_installed()
    # One of its dependencies has syntax that Python warns about.
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        from reasoning_gym.factory import DATASETS
    return dict(DATASETS)


@dataclass(frozen=True)
class GymSource:
    """The distinct questions of one split of a task.

    A hash of a question's text decides its split, so the splits share no question, whatever their seeds and sizes.
    """

    name: str
    task: str
    split: str
    size: int
    seed: int
    options: dict[str, Any]

    @classmethod
    def parse(cls, name: str, default_split: str | None) -> Self:
        """Read a name of the form `reasoning-gym:TASK[:SPLIT][:KEY=VALUE]...`."""
        task, *parts = name.removeprefix(PREFIX).split(":")
        split = parts.pop(0) if parts and parts[0] in DEFAULT_SIZES else default_split or "test"
        try:
            if not all("=" in part for part in parts):
                raise ValueError(f"give {PREFIX}TASK, then :train or :test, then options such as :size=100")
            options = {key: yaml.safe_load(value) for key, _, value in (part.partition("=") for part in parts)}
            size, seed = options.pop("size", DEFAULT_SIZES[split]), options.pop("seed", 0)
            if not (isinstance(size, int) and isinstance(seed, int) and 0 < size <= MAX_SIZE and seed >= 0):
                raise ValueError(f"size is a whole number from 1 to {MAX_SIZE:,}, and seed is one from 0")
            create_task(task, options)
        except (ValueError, yaml.YAMLError) as error:
            raise UserError(f"{name}: {first_line(error)}") from None
        return cls(name, task, split, size, seed, options)

    def identity(self) -> object:
        return self.name, self.split, VERSION

    def rows(self, field_names: Collection[str], store_image: StoreImage | None = None) -> Rows:
        # A task seeds each item with `seed + index`, so neighbouring seeds would give nearly the same items.
        attempts = 4 * HELD_OUT_ONE_IN * self.size + MAX_MISSES
        task = create_task(self.task, self.options | {"seed": self.seed << 32, "size": attempts})
        questions: set[str] = set()
        index = misses = 0
        while len(questions) < self.size and misses < MAX_MISSES and index < attempts:
            try:
                entry = task[index]
            except Exception as error:
                raise UserError(f"{self.name}: the task cannot make a question: {first_line(error)}") from error
            index, misses = index + 1, misses + 1
            is_held_out = zlib.crc32(entry["question"].encode()) % HELD_OUT_ONE_IN == 0
            if is_held_out == (self.split == "test") and entry["question"] not in questions:
                questions.add(entry["question"])
                misses = 0
                row = entry | {"data_source": self.task, "task_options": self.options}
                yield RowLocation(self.name, len(questions), "row"), json.loads(json.dumps(row, default=str))
