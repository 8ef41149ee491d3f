"""`make docs`: draw the manual's charts from the table in docs/performance.md and the CSV files in docs/figures."""

import csv
import re
from itertools import groupby, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

DOCS = Path(__file__).parents[1] / "docs"
FOLDER = DOCS / "figures"
BLUE, GREY = "#2f6fb0", "#afb8c1"
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    # Text stays text, which keeps the files small, and a fixed salt keeps their ids the same in every run.
    "svg.fonttype": "none",
    "svg.hashsalt": "megalign",
}
CURVES = {"agent": "success rate", "dapo": "accuracy", "guess_word": "success rate", "sentiment": "reward"}
"""The name of each learning curve's CSV file, and the label of its y axis."""


def read_benchmark(page: str) -> list[tuple[str, float, float]]:
    """Return the title, the speed ratio and the memory ratio of each row of the page's first table against TRL."""
    lines = page.splitlines()
    start = next(index for index, line in enumerate(lines) if re.match(r"\|.*TRL.*speed.*memory", line))
    table = takewhile(lambda line: line.startswith("|"), lines[start:])
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    speed, memory = (next(index for index, name in enumerate(header) if word in name) for word in ("speed", "memory"))
    return [
        (
            row[0].replace("`", ""),
            float(re.findall(r"([\d.]+)x", row[speed])[0]),
            float(re.findall(r"\d+\.\d+", row[memory])[-1]),
        )
        for row in rows
    ]


def benchmark_chart() -> Figure:
    titles, speeds, memories = zip(*read_benchmark((DOCS / "performance.md").read_text(encoding="utf-8")), strict=True)
    figure = Figure(figsize=(8.1, 0.6 + 0.25 * len(titles)))
    left, right = figure.subplots(1, 2, sharey=True)
    panels = [(left, "Speed (higher is better)", speeds), (right, "Peak memory (lower is better)", memories)]
    for axes, title, ratios in panels:
        bars = axes.barh(titles, ratios, color=BLUE, height=0.7)
        axes.bar_label(bars, fmt="{:.2f}x", padding=4, bbox={"facecolor": "white", "edgecolor": "none", "pad": 2})
        axes.axvline(1, color=GREY, linestyle="--", zorder=0)
        axes.set(title=title, xlim=(0, 1.2 * max(1, *ratios)))
        axes.set_xticks([1], ["TRL = 1x"])
        axes.tick_params(left=False)
    left.invert_yaxis()
    return figure


def learning_curve(name: str) -> Figure:
    """Plot a CSV file's `training` and `held_out` columns against `step`, in one panel for each `method`."""
    rows = csv.DictReader((FOLDER / f"{name}.csv").read_text(encoding="utf-8").splitlines())
    runs = {method: list(steps) for method, steps in groupby(rows, lambda row: row["method"])}
    figure = Figure(figsize=(8.1 if len(runs) > 1 else 5.5, 2.8))
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, (method, steps) in zip(panels, runs.items(), strict=True):
        training, held_out = (
            {int(row["step"]): row[column] for row in steps if row[column]} for column in ("training", "held_out")
        )
        axes.plot(list(training), list(map(float, training.values())), ".-", color=GREY, label="training rollouts")
        axes.plot(list(held_out), list(map(float, held_out.values())), "o-", color=BLUE, label="held-out set")
        for step, value in held_out.items():
            axes.annotate(value, (step, float(value)), (0, 7), textcoords="offset points", ha="center")
        axes.set(title=method if len(runs) > 1 else "", xlabel="step")
        axes.margins(x=0.14 if len(runs) > 1 else 0.07, y=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 5, 10]))
    panels[0].set(ylabel=CURVES[name], ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def draw(folder: Path) -> None:
    """Write every chart into `folder`, as NAME.svg."""
    with matplotlib.rc_context(STYLE):
        for name, figure in (
            {"benchmark": benchmark_chart()} | {name: learning_curve(name) for name in CURVES}
        ).items():
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(FOLDER)
