import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from megalign.config.keys import dotted, fields_of
from megalign.config.run import RunConfig
from megalign.recipes import RECIPES
from megalign.serving.settings import Serve, ServedCritic
from megalign.settings import Settings
from scripts import figures, settings_page

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Documented(Settings):
    rate: float = 1e-6
    """Either a | b,
    see docs/data.md#the-cache."""


class Undocumented(Documented):
    size: int = 1


def test_the_page_of_settings_is_current_and_has_every_key():
    page = settings_page.PAGE.read_text(encoding="utf-8")
    assert page == settings_page.page(), "run `make docs`"
    sections = fields_of(RunConfig) | {name: recipe.section for name, recipe in RECIPES.items()}
    keys = dotted(sections | {"serve": Serve, "critic": ServedCritic})
    rows = [line.split("|") for line in page.partition(settings_page.MARK)[2].splitlines() if line.startswith("| `")]
    listed = [key for row in rows for key in re.findall("`(.*?)`", row[1]) if "*" not in key or "the keys of" in row[3]]
    assert [
        key for key in keys if not any(fnmatchcase(key, each) or each.startswith(f"{key}.") for each in listed)
    ] == []


def test_a_field_becomes_a_row_and_one_without_a_description_is_refused():
    row = settings_page.Tables().table("own", Documented).splitlines()[-1]
    assert row == r"| `own.rate` | `1e-6` | Either a \| b, see [the cache](data.md#the-cache). |"
    with pytest.raises(ValueError, match=r"own\.size has no description"):
        settings_page.Tables().table("own", Undocumented)


def test_the_charts_show_the_current_figures(tmp_path):
    def labels(chart):
        return re.findall(r">([^<]+)</text>", chart.read_text(encoding="utf-8"))

    figures.draw(tmp_path)
    assert "TRL = 1x" in labels(tmp_path / "benchmark.svg")
    for chart in tmp_path.iterdir():
        assert labels(figures.FOLDER / chart.name) == labels(chart), "run `make docs`"


def test_the_benchmark_chart_reads_the_ratios_and_not_the_seconds_or_the_ranges():
    table = """
| | megalign | TRL | speed | with sharing off | peak memory |
|---|---|---|---|---|---|
| DPO, `pairs` | 2.0 (1.9-2.1) | 5.0 | **2.50x** (2.40-2.60) | 1.20x | 3.0 / 4.0 GB = 0.75 |

| another | table |"""
    assert figures.read_benchmark(table) == [("DPO, pairs", 2.5, 0.75)]


def test_the_readme_repeats_the_current_speeds():
    table = figures.read_benchmark((ROOT / "docs/performance.md").read_text(encoding="utf-8"))
    speeds = {title: f"{speed:.2f}" for title, speed, _ in table}
    rows = ["DPO, qa_pairs", "GRPO, whole step, gsm8k", "GRPO, whole step, qa_pairs", "SFT, instructions"]
    stated = re.findall(r"(\d+\.\d+)x", prose(ROOT / "README.md").partition("**Speed.**")[2])
    assert stated[: len(rows)] == [speeds[row] for row in rows]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
