"""Runs that were stored in each checkpoint format still resume and export. Never write these folders again."""

import shutil
from pathlib import Path

import pytest

from megalign.training.config import load_run
from megalign.training.export import export
from megalign.training.saved import FORMAT
from tests import reference
from tests.models import sums
from tests.ranks import on_ranks
from tests.runs import metrics_of, said
from tests.training.test_loop import groups_of


def export_then_resume():
    export("run", Path("exported"))
    return said(load_run("run/config.yaml", ["train.steps=3", "parallel.tp=1"]))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_exports_and_takes_its_third_step(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "stored"))
    assert "going on from run/checkpoints/step_2" in on_ranks({}, export_then_resume)[0]
    steps = [groups_of("start", sums(2, pairs=True))] * 3
    for folder, count in [("exported", 2), ("run/model", 3)]:
        wanted, found = reference.train("start", "dpo", steps[:count]), reference.trained(reference.load(folder))
        assert max(reference.distance(found[name], wanted["weights"][name]) for name in found) < 1e-4
    assert [line["loss"] for line in metrics_of(Path("run"))] == pytest.approx(wanted["losses"], rel=1e-5)
