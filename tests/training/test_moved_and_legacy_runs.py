"""A run resumes with the tokens that it had: when its files have moved, and when the first release began it."""

import os
import shutil
from datetime import datetime

import pytest
import yaml

from megalign import UserError
from megalign.config.loading import dump_run, load_run, parse_stored
from megalign.training.checkpointing.changes import changes
from megalign.training.checkpointing.index import Checkpoint
from megalign.training.checkpointing.legacy import LEGACY_VALUES
from tests.data.test_turns import CHATS, answer, user
from tests.models import write_rows
from tests.ranks import on_ranks
from tests.runs import results_of, train_all
from tests.templates import save_with_template


def as_the_first_release_stored_it(folder, day):
    """Remove the keys that the first release lacked from a run's folder, and date its files."""

    def without_new_keys(settings):
        for key in [*LEGACY_VALUES, "data.history", "data.markers", "data.template_date"]:
            del settings[key.split(".")[0]][key.split(".")[1]]
        return settings

    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump(without_new_keys(yaml.safe_load(config.read_text())), sort_keys=False))
    for checkpoint in map(Checkpoint.open, folder.glob("checkpoints/step_*")):
        without_new_keys(checkpoint.index.settings)
        checkpoint.write_index()
    for path in folder.rglob("*"):
        os.utime(path, (day.timestamp(),) * 2)


def train_stop_and_resume(folder):
    def run(output, *arguments, place="here"):
        paths = [f"model={folder / place / 'model'}", f"data.train={folder / place / 'rows.jsonl'}"]
        common = ["train.steps=3", "train.batch_size=2", "optim.lr=1e-2", "precision=fp32", "data.eval=0.3"]
        return load_run("sft", [*paths, *common, f"output={folder / output}", *arguments])

    as_released = [*(f"{key}={value}" for key, value in LEGACY_VALUES.items()), "data.template_date=2025-05-04"]
    train_all([run("unbroken", *as_released), run("old", *as_released)], [None, 1])
    # Its tokens came from a cache entry that was two days old.
    as_the_first_release_stored_it(folder / "old", datetime(2025, 5, 6, 12))
    said = train_all([run("old")], [2])
    shutil.move(folder / "here", folder / "there")
    return said + train_all([run("old", place="there")])


@pytest.mark.full
def test_a_run_of_the_first_release_keeps_its_tokens_and_their_date_and_its_files_may_move(tmp_path):
    save_with_template(tmp_path / "here" / "model", "gptoss", num_hidden_layers=1)
    rows = [{"messages": CHATS["reasoning under a key"]}, {"messages": [user(1), answer(2)], "label": False}]
    rows += [{"prompt": "<|end|>", "completion": "a", "chat_template_kwargs": {"reasoning_effort": "low"}}]
    write_rows(tmp_path / "here" / "rows.jsonl", rows)
    first, second = on_ranks({}, train_stop_and_resume, tmp_path)[0]
    assert "changed data.template_date: None -> 2025-05-04" in first
    assert f"changed model: {tmp_path / 'here' / 'model'} -> {tmp_path / 'there' / 'model'}" in second
    assert results_of(tmp_path / "old") == results_of(tmp_path / "unbroken")


def test_only_the_paths_of_what_has_a_fingerprint_may_change():
    def run(*arguments, first="a", weight=1):
        mix = f"data.train=[{{path: {first}, weight: {weight}}}, {{path: b, weight: 1}}]"
        return parse_stored(dump_run(load_run("dpo", ["model=m", "reference=r", "data.eval.x=e", mix, *arguments])))

    moved = run("model=n", "reference=s", "data.eval.x=f", first="c")
    assert len(changes(run(), moved, may_move=True)) == 4
    for other, may_move in [(moved, False), (run(weight=2), True), (run("data.eval.y=f"), True)]:
        with pytest.raises(UserError, match="cannot resume"):
            changes(run(), other, may_move=may_move)
