"""Show a run's progress: as a bar on a terminal, and otherwise as one line per step."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megalign.monitoring.metric_names import STDERR, is_source_metric

ROLLOUT_METRICS = {
    "reward": "reward {:.4f}  ",
    "length": "length {:.1f}  ",
    "mixed_groups": "mixed groups {:.0%}  ",
}
"""How a step shows the metrics of an online method. A group is mixed if its rewards differ."""


def evaluation_table(metrics: Mapping[str, float]) -> str:
    """Return a line for each metric of an evaluation, with its standard error."""
    scores = _scores(metrics)
    width = max(map(len, scores), default=0)
    return "\n".join(f"{name:{width}}  {text}" for name, text in scores.items())


def _scores(metrics: Mapping[str, float]) -> dict[str, str]:
    """Format each metric as `mean +/- standard error`, by its name. A name comes from the data, so it is escaped."""
    scores = {}
    for name, value in metrics.items():
        if name != "step" and not (name.endswith(STDERR) and name.removesuffix(STDERR) in metrics):
            error = metrics.get(name + STDERR, math.nan)
            shown = name if name.isprintable() else repr(name)[1:-1]
            scores[shown] = f"{value:.4f}" + ("" if math.isnan(error) else f" +/- {error:.4f}")
    return scores


class ProgressDisplay:
    """The console output of a run. With `quiet`, it prints nothing."""

    def __init__(self, steps: int, quiet: bool) -> None:
        self.steps = steps
        self.console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=self.console, disable=quiet or not self.console.is_terminal)
        self.task = self.bar.add_task("", total=steps)
        self.timed_steps = self.seconds = self.tokens = 0.0

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def print(self, text: str) -> None:
        self.console.print(text)

    def show(self, line: Mapping[str, float]) -> None:
        """Show one line of `metrics.jsonl`: a training step, a skipped step or an evaluation."""
        step = int(line["step"])
        if "skipped" in line:
            self.print(f"step {step}/{self.steps}  skipped: its loss or gradient is not finite")
            return
        if "loss" not in line:
            # This line is an evaluation. The metrics of each data source would bury the others, so only the report
            # shows them. The same holds for an `ended/` metric that is 0.
            hidden = {name for name in line if is_source_metric(name) or ("/ended/" in name and not line[name])}
            scores = _scores({name: value for name, value in line.items() if name not in hidden})
            self.print("  ".join([f"step {step}", *(f"{name} {text}" for name, text in scores.items())]))
            return
        self.timed_steps += 1
        self.seconds += line["seconds"]
        self.tokens += line["tokens"]
        remaining = timedelta(seconds=round(self.seconds / self.timed_steps * (self.steps - step)))
        rollouts = "".join(text.format(line[name]) for name, text in ROLLOUT_METRICS.items() if name in line)
        status = f"{rollouts}loss {line['loss']:.4f}  {self.tokens / self.seconds:,.0f} tokens/s  {remaining} left"
        self.bar.update(self.task, completed=step, description=status)
        if self.bar.disable:
            self.print(f"step {step}/{self.steps}  {status}")
