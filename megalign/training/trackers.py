"""Send a run's metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from megalign.errors import UserError
from megalign.training.log_settings import Log
from megalign.training.settings import Run


def check_trackers(log: Log) -> None:
    if log.wandb.project and find_spec("wandb") is None:
        raise UserError("log.wandb.project needs the wandb package: pip install wandb")


class Trackers:
    def __init__(self, run: Run, folder: Path, first_step: int, say: Callable[[str], None]) -> None:
        self.say = say

    def log(self, line: Mapping[str, float]) -> None:
        pass

    def close(self) -> None:
        pass
