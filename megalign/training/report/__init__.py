"""One self-contained HTML page about one run or several."""

from collections.abc import Sequence
from pathlib import Path


def write_report(runs: Sequence[Path], page: Path) -> None:
    pass
