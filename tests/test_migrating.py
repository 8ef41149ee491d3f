"""The page for users of other libraries: its keys exist, and its walkthrough runs."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from megalign.cli.main import app
from megalign.config.keys import dotted, fields_of
from megalign.config.run import RunConfig
from megalign.recipes import RECIPES
from megalign.rewards.settings import RewardSource
from tests.ranks import on_ranks
from tests.runs import metrics_of

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("library", ["verl", "TRL", "NeMo RL"])
def test_every_key_that_a_table_maps_to_exists(library):
    sections = {name: recipe.section for name, recipe in RECIPES.items()} | {"rewards": RewardSource}
    known = dotted(fields_of(RunConfig) | sections)
    table = PAGE.partition(f"| {library} | megalign |\n")[2].partition("\n\n")[0]
    keys = [key for row in table.splitlines() for key in re.findall(r"`(\w+\.[\w.]+)[=`]", row.split("|")[2])]
    assert len(keys) > 20
    # These two keys hold mappings, whose entries a user names.
    assert {re.sub(r"^(data\.(columns|eval))\..*", r"\1", key) for key in keys} - set(known) == set()


def run_commands(folder, commands):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for program, *arguments in map(shlex.split, commands):
            if program == "python":
                runpy.run_path(*arguments)
            else:
                get_command(app).main(arguments, standalone_mode=False)


@pytest.mark.full
def test_the_walkthrough_runs_as_it_is_written_with_a_tiny_model(tiny, tmp_path):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        model = tiny(num_hidden_layers=1)
        (tmp_path / name).write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    (commands,) = re.findall(r"```\n(python .*?)```", PAGE, re.DOTALL)
    on_ranks({}, run_commands, tmp_path, commands.splitlines())
    first, *_, last = metrics_of(tmp_path / "runs" / "job")
    assert metrics_of(tmp_path / "evals" / "before") == [first]
    assert metrics_of(tmp_path / "evals" / "after") == [last]
    assert last["step"] == 10
    assert {"eval/acc_stderr", "eval/source/addition/acc", "eval/source/subtraction/acc"} <= last.keys()
