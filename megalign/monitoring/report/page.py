"""Decide what the report shows and in which order, and render it as HTML."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from megalign import __version__
from megalign.errors import UserError, error_reason
from megalign.monitoring.metric_names import STDERR, is_source_metric
from megalign.monitoring.report import chart
from megalign.monitoring.report.chart import Chart, build_chart, format_number
from megalign.monitoring.report.history import Curve, History, read_history
from megalign.monitoring.report.json_lines import reporting_read_errors
from megalign.monitoring.report.rollouts import BestAndWorst, SavedGroup, read_best_and_worst, read_groups
from megalign.monitoring.report.stored_settings import read_settings, without_logins
from megalign.monitoring.report.thumbnails import Thumbnails
from megalign.platform.disk import write_atomically

LEADING_METRICS = ("reward", "acc", "loss", "accuracy", "kl", "entropy", "length", "mixed_groups", "grad_norm", "lr")
"""The metrics whose charts come first, in this order."""
SPEED_METRICS = ("tokens_per_second", "seconds", "mfu", "tflops", "peak_memory", "tokens", "computed_tokens")
SECTIONS = ("Training", "Rewards", "Evaluation", "Sources", "Speed")
NOT_SHOWN_BY_SOURCE = ("/cut_off", "/skipped_prompts", "/mixed_groups")
"""The metrics that get no chart for each data source, because they would bury the scores."""
PHASES = ("refit", "generate", "reward", "forward", "forward_backward", "optimizer")
CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
"""A translation table that replaces control characters with visible symbols."""


@dataclass(frozen=True)
class StoredRun:
    """Everything that the report has read from one run folder."""

    name: str
    finished: bool
    settings: dict[str, str]
    history: History
    rollouts: list[BestAndWorst]
    groups: list[SavedGroup]

    @property
    def steps(self) -> int:
        """The number of steps that were timed. For a fork, this is less than its last step."""
        return max(1, self.history.curves.get("seconds", Curve()).count)

    @property
    def phases(self) -> dict[str, float]:
        """The total seconds of each phase. With `other`, they add up to the time of all the steps."""
        names = [name for name in self.history.curves if _is_phase(name)]
        parts = {name.removesuffix("_seconds"): self.history.total(name) for name in names}
        parts["other"] = self.history.total("seconds") - sum(parts.values())
        return {name: seconds for name, seconds in parts.items() if seconds > 0}


@dataclass(frozen=True)
class Section:
    """The charts under one heading of the page."""

    title: str
    charts: list[Chart]
    constants: list[Chart]
    """The metrics that never changed, which are listed instead of drawn."""


def write_report(runs: Sequence[Path], page: Path) -> None:
    """Write a report on the run folders `runs` to the HTML file `page`."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{page}: give a file whose name ends in .html")
    content = _render([_read_run(folder, name) for name, folder in _name_runs(runs).items()], Thumbnails(runs))
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, content.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"cannot write {page}: {error_reason(error)}") from error


def _name_runs(runs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by its folder, or if those names clash, by its path below the runs' common parent."""
    folders = {Path(os.path.normpath(run.absolute())): run for run in runs}
    if len({path.name for path in folders}) == len(folders):
        return {path.name: run for path, run in folders.items()}
    return {str(path.relative_to(os.path.commonpath(list(folders)))): run for path, run in folders.items()}


def _read_run(folder: Path, name: str) -> StoredRun:
    config, metrics = folder / "config.yaml", folder / "metrics.jsonl"
    with reporting_read_errors(folder):
        if not (config.exists() or metrics.exists()):
            reason = "it has no config.yaml or metrics.jsonl" if folder.is_dir() else "there is no such folder"
            raise UserError(f"{folder} is not a run: {reason}")
        history = read_history(metrics) if metrics.exists() else History()
        is_evaluation = (folder / "eval.yaml").exists() and not config.exists()
        config = folder / "eval.yaml" if is_evaluation else config
        settings = read_settings(config) if config.exists() else {}
        rollouts, groups = read_best_and_worst(folder, history.last_step), read_groups(folder, history.last_step)
        return StoredRun(name, is_evaluation or (folder / "model").is_dir(), settings, history, rollouts, groups)


def _render(runs: Sequence[StoredRun], thumbnails: Thumbnails) -> str:
    environment = Environment(
        loader=PackageLoader("megalign.monitoring.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "duration": _duration,
        "excerpt": _excerpt,
        "thumbnails": thumbnails.html,
    }
    environment.tests["source_metric"] = is_source_metric
    keys = {key: None for run in runs for key in run.settings}
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if len(set(values)) > 1}
    phases = list({name: None for run in runs for name in run.phases if name != "other"})
    return environment.get_template("page.html.j2").render(
        runs=runs,
        sections=_sections(runs),
        phases=[*sorted(phases, key=lambda name: _sort_index(name, PHASES)), "other"],
        # List last the keys that only some runs have, or they would bury those that were set differently.
        differing=sorted(differing.items(), key=lambda item: None in item[1]),
        shared=[(key, values[0]) for key, values in settings.items() if key not in differing],
        frame=chart,
        version=__version__,
    )


def _sections(runs: Sequence[StoredRun]) -> list[Section]:
    metrics: dict[str, dict[int, Curve]] = {}
    for index, run in enumerate(runs):
        for name, curve in run.history.curves.items():
            metrics.setdefault(name, {})[index] = curve
    curves = [curve for each in metrics.values() for curve in each.values()]
    steps = [point.step for curve in curves for point in curve.points] + [gap for each in curves for gap in each.gaps]
    # A fork's steps continue from those of its source, so the x-axis need not start at 0.
    first = min(steps, default=0)
    last = max(*(run.history.last_step for run in runs), *steps, 0)
    errors = {name: metrics.pop(name + STDERR) for name in list(metrics) if name + STDERR in metrics}
    sections = {title: Section(title, [], []) for title in SECTIONS}
    order = LEADING_METRICS + SPEED_METRICS
    for name in sorted(metrics.keys() - {"skipped"}, key=lambda name: (_sort_index(name, order), name)):
        title = _section_title(name)
        if title == "Sources" and name.endswith(NOT_SHOWN_BY_SOURCE):
            continue
        constant = all(curve.low == curve.high and not curve.gaps for curve in metrics[name].values())
        listed = constant and title != "Rewards" and name.rpartition("/")[2] not in ("reward", "loss")
        charts = sections[title].constants if listed else sections[title].charts
        charts.append(build_chart(name, metrics[name], errors.get(name, {}), first if first > last / 10 else 0, last))
    return [section for section in sections.values() if section.charts or section.constants]


def _section_title(metric: str) -> str:
    if is_source_metric(metric):
        return "Sources"
    if metric.startswith("eval/"):
        return "Evaluation"
    if metric.startswith("reward/"):
        return "Rewards"
    return "Speed" if metric in SPEED_METRICS or _is_phase(metric) else "Training"


def _is_phase(name: str) -> bool:
    return name.endswith("_seconds") and "/" not in name


def _sort_index(name: str, order: Sequence[str]) -> int:
    """Return a metric's index in `order`, or one past the end. An evaluation metric sorts like its training one."""
    name = name.rpartition("/")[2] if name.startswith("eval/") or is_source_metric(name) else name
    return order.index(name) if name in order else len(order)


def _duration(seconds: float) -> str:
    for unit, name in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds * 1000:.3g} ms"


def _excerpt(text: str, max_characters: int) -> str:
    """Shorten `text` for display by cutting out its middle, since an answer's result is usually at the end."""
    text = without_logins(text)
    if len(text) > max_characters:
        head, tail = text[: max_characters // 2], text[-max_characters // 2 :]
        text = f"{head}\n[… {len(text) - max_characters:,} characters left out …]\n{tail}"
    return text.translate(CONTROL_PICTURES)
